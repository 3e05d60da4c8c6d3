"""Runs a detector over labelled images, and scores what it finds."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rsfast.data import Sample, open_dataset
from rsfast.data.resizing import fitted_size
from rsfast.evaluation import report
from rsfast.evaluation.metrics import Metrics, require_boxes, score
from rsfast.files import StrPath
from rsfast.framing import Scale
from rsfast.inference.detections import Detections, Options
from rsfast.inference.detector import Detector, Prepared
from rsfast.names import positions_of
from rsfast.processes import ALONE, Processes

LOWEST_SCORE = 0.001


class Validation:
    """For a detector whose weights may change. It keeps up to `cache_bytes` of decoded images.

    Processes share out whole batches and whole scenes, so their number changes no result.
    """

    def __init__(
        self,
        detector: Detector,
        samples: Sequence[Sample],
        names: Sequence[str],
        cache_bytes: int = 0,
        processes: Processes = ALONE,
        options: Options = Options(LOWEST_SCORE),  # noqa: B008
    ) -> None:
        require_boxes(samples)
        _check_classes(detector.names, names, samples)
        self.detector, self.samples, self.names, self.room = detector, samples, names, cache_bytes
        self.processes, self.options = processes, options
        sizes, framing = [s.size for s in samples], detector.framing_for(options)
        scenes = [index for index, size in enumerate(sizes) if framing.is_scene(size)]
        images = [index for index, size in enumerate(sizes) if not framing.is_scene(size)]
        images.sort(key=lambda index: fitted_size(sizes[index], detector.imgsz))  # for full batches
        self.scenes, self.images = processes.share(scenes), processes.share(images, detector.group)
        self.cached: dict[int, Prepared] = {}

    def __call__(
        self,
        max_detections: int | None = None,
        progress: Callable[[Path, int, int], None] | None = None,
    ) -> Metrics:
        detector, options = self.detector, self.options
        detector.refold()
        own: dict[int, Detections | None] = {}
        for (index, image), found in detector.detect_each(
            self._read, self.images, len(self.images), options
        ):
            own[index] = found
            if (
                index not in self.cached
                and (size := image.pixels.untyped_storage().nbytes()) <= self.room
            ):
                self.cached[index], self.room = image, self.room - size
        for index in self.scenes:
            sample = self.samples[index]
            with detector.open(sample.image, options, sample.window) as raster:
                own[index] = detector.detect_scene(
                    raster, options, progress and partial(progress, sample.image)
                )
        every = {
            i: d for share in self.processes.gather(own) for i, d in share.items() if d is not None
        }
        ordered = [every[index] for index in range(len(self.samples))]
        return score(ordered, self.samples, self.names, max_detections)

    def _read(self, index: int) -> tuple[tuple[int, Prepared], Prepared]:
        if (image := self.cached.get(index)) is None:
            sample = self.samples[index]
            with self.detector.open(sample.image, self.options, sample.window) as raster:
                image = self.detector.prepare(raster)
        return (index, image), image


def evaluate(
    detector: Detector,
    data: StrPath,
    split: str | None = None,
    *,
    format: str | None = None,
    max_detections: int | None = None,
    out: StrPath | None = None,
    scale: Scale = None,
    bands: str | Sequence[int | str] | None = None,
    value_range: str | Sequence[float] | None = None,
    progress: Callable[[Path, int, int], None] | None = None,
) -> Metrics:
    """Score a detector on a split: by default the validation list, or every image without lists.

    `max_detections` is for each image and class; pycocotools' is 100. `out` is a folder for the
    figures as JSON, the plots and some predictions. The rest are as in `predict_files`.
    """
    if max_detections is not None and max_detections < 1:
        raise ValueError(f"max_detections must be at least 1, not {max_detections}.")
    options = Options(LOWEST_SCORE, scale=scale, bands=bands, value_range=value_range)
    dataset = open_dataset(data, format, detector.bands_for(options))
    if out is not None:
        dataset.refuse_writing(Path(out))
        if any(Path(out, name).exists() for name in report.FILES):
            raise FileExistsError(f"{out} already holds results. Choose another folder.")
    dataset.warn_of_problems()
    samples = dataset.split(split)
    metrics = Validation(detector, samples, dataset.names, options=options)(
        max_detections, progress
    )
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        dataset.set_apart(Path(out))
        report.write_report(metrics, detector, samples, dataset.names, Path(out), options)
    return metrics


def _check_classes(known: Sequence[str], names: Sequence[str], samples: Sequence[Sample]) -> None:
    positions = positions_of(names, known)
    if all(position is None for position in positions):
        raise ValueError(
            f"The model's classes ({', '.join(known):.300}) include none of the data's "
            f"({', '.join(names):.300})."
        )
    present = sorted({label for sample in samples for label in sample.labels.tolist()})
    if unknown := [names[i] for i in present if positions[i] is None]:
        message = f"The model lacks these classes, which so score 0: {', '.join(unknown):.300}."
        warnings.warn(message, stacklevel=4)
