"""Runs a detector over labelled images, and scores what it finds."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rsfast.data import Sample, open_dataset
from rsfast.data.images import image_size
from rsfast.data.workers import map_batches
from rsfast.evaluation import report
from rsfast.evaluation.metrics import Metrics, require_boxes, score
from rsfast.files import StrPath
from rsfast.inference.detector import Detections, Detector, Prepared
from rsfast.names import positions_of
from rsfast.processes import ALONE, Processes

LOWEST_SCORE = 0.001
BATCH_PIXELS = {"cpu": 4 * 640**2, "cuda": 16 * 640**2}


class Validation:
    """For a detector whose weights may change. It keeps up to `cache_bytes` of decoded images.

    Processes share out whole batches, so their number changes no result.
    """

    def __init__(
        self,
        detector: Detector,
        samples: Sequence[Sample],
        names: Sequence[str],
        cache_bytes: int = 0,
        processes: Processes = ALONE,
    ) -> None:
        require_boxes(samples)
        _check_classes(detector.names, names, samples)
        self.detector, self.samples, self.names, self.room = detector, samples, names, cache_bytes
        self.processes, self.batches = processes, self._batches()[processes.rank :: processes.count]
        self.cached: dict[int, Prepared] = {}

    def __call__(self, max_detections: int | None = None) -> Metrics:
        own: dict[int, Detections] = {}
        read = map_batches(self._read, self.batches, self.detector.device)
        for batch, images in zip(self.batches, read, strict=True):
            own.update(zip(batch, self.detector.detect(images, LOWEST_SCORE), strict=True))
            for index, image in zip(batch, images, strict=True):
                if index not in self.cached and image.pixels.nbytes <= self.room:
                    self.cached[index], self.room = image, self.room - image.pixels.nbytes
        found = {i: d for share in self.processes.gather(own) for i, d in share.items()}
        ordered = [found[index] for index in range(len(self.samples))]
        return score(ordered, self.samples, self.names, max_detections)

    def _read(self, index: int) -> Prepared:
        return self.cached.get(index) or self.detector.prepare(self.samples[index].image)

    def _batches(self) -> list[list[int]]:
        """Of images that are padded to one size."""
        alike, batches = defaultdict(list), []
        for index, sample in enumerate(self.samples):
            alike[self.detector.padded_size(image_size(sample.image))].append(index)
        for (width, height), indices in alike.items():
            step = max(1, BATCH_PIXELS[self.detector.device.type] // (height * width))
            batches += [indices[i : i + step] for i in range(0, len(indices), step)]
        return batches


def evaluate(
    detector: Detector,
    data: StrPath,
    split: str | None = None,
    *,
    format: str | None = None,
    max_detections: int | None = None,
    out: StrPath | None = None,
) -> Metrics:
    """Score a detector on a split: by default the validation list, or every image without lists.

    `max_detections` is for each image and class; pycocotools' is 100. `out` is a folder for the
    figures as JSON, the plots and some predictions.
    """
    if max_detections is not None and max_detections < 1:
        raise ValueError(f"max_detections must be at least 1, not {max_detections}.")
    dataset = open_dataset(data, format, detector.bands)
    if out is not None:
        dataset.refuse_writing(Path(out))
        if any(Path(out, name).exists() for name in report.FILES):
            raise FileExistsError(f"{out} already holds results. Choose another folder.")
    dataset.warn_of_problems()
    samples = dataset.split(split)
    metrics = Validation(detector, samples, dataset.names)(max_detections)
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        dataset.set_apart(Path(out))
        report.write_report(metrics, detector, samples, dataset.names, Path(out))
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
