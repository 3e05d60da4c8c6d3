"""Runs a detector over labelled images, and scores what it finds."""

from collections import defaultdict
from collections.abc import Sequence

from rsfast.data import Sample, open_dataset
from rsfast.data.workers import map_batches
from rsfast.evaluation.metrics import Metrics, require_boxes, require_common_class, score
from rsfast.files import StrPath
from rsfast.inference.detector import Detections, Detector, Prepared

LOWEST_SCORE = 0.001
# Images are read this many pixels at a time, and those of one size then share a batch.
READ_PIXELS, BATCH_PIXELS = 128 * 640**2, {"cpu": 4 * 640**2, "cuda": 16 * 640**2}


class Validation:
    """For a detector whose weights may change. It keeps up to `cache_bytes` of decoded images."""

    def __init__(
        self,
        detector: Detector,
        samples: Sequence[Sample],
        names: Sequence[str],
        cache_bytes: int = 0,
    ) -> None:
        require_common_class(detector.names, names)
        require_boxes(samples)
        self.detector, self.samples, self.names, self.room = detector, samples, names, cache_bytes
        self.cached: dict[Sample, Prepared] = {}

    def __call__(self) -> Metrics:
        step = max(1, READ_PIXELS // self.detector.imgsz**2)
        runs = [self.samples[i : i + step] for i in range(0, len(self.samples), step)]
        found: list[Detections] = []
        for run, images in zip(
            runs, map_batches(self._read, runs, self.detector.device), strict=True
        ):
            found += self._detect(images)
            for sample, image in zip(run, images, strict=True):
                if sample not in self.cached and image.pixels.nbytes <= self.room:
                    self.cached[sample], self.room = image, self.room - image.pixels.nbytes
        return score(found, self.samples, self.names)

    def _read(self, sample: Sample) -> Prepared:
        return self.cached.get(sample) or self.detector.prepare(sample.image)

    def _detect(self, images: Sequence[Prepared]) -> list[Detections]:
        alike = defaultdict(list)
        found: dict[int, Detections] = {}
        for index, image in enumerate(images):
            alike[image.pixels.shape].append(index)
        for (height, width, _), indices in alike.items():
            step = max(1, BATCH_PIXELS[self.detector.device.type] // (height * width))
            for batch in (indices[i : i + step] for i in range(0, len(indices), step)):
                detections = self.detector.detect([images[i] for i in batch], LOWEST_SCORE)
                found.update(zip(batch, detections, strict=True))
        return [found[index] for index in range(len(images))]


def evaluate(detector: Detector, data: StrPath, split: str | None = None) -> Metrics:
    """Score a detector on a split: by default the validation list, or every image without lists."""
    dataset = open_dataset(data)
    dataset.warn_of_problems()
    return Validation(detector, dataset.split(split), dataset.names)()
