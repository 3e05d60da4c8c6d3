"""What a data set holds, in numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rsfast.data.dataset import Dataset, Sample, box_sides, count_by_size


@dataclass(frozen=True)
class Summary:
    """A box's size is the side of a square of its area, in the image's own pixels."""

    format: str
    images: int
    backgrounds: int  # images without a box
    boxes: int
    ignored: int  # crowds and difficult objects, which `boxes` leaves out
    classes: dict[str, int]  # boxes
    class_images: dict[str, int]
    class_sizes: dict[str, tuple[float, ...]]  # the least, the median and the largest
    sizes: dict[str, int]  # boxes that are small, medium and large
    splits: dict[str, int]  # images, in the whole data set
    problems: list[str]  # in the whole data set, with the errors first
    errors: int


def summarise(dataset: Dataset, samples: Sequence[Sample]) -> Summary:
    names, counts = dataset.names, [len(sample.labels) for sample in samples]
    labels = np.concatenate([sample.labels for sample in samples])
    boxes = np.bincount(labels, minlength=len(names))
    pairs = np.unique(np.arange(len(samples)).repeat(counts) * len(names) + labels)
    images = np.bincount(pairs % max(1, len(names)), minlength=len(names))
    by_class = np.split(box_sides(samples)[labels.argsort()], boxes.cumsum()[:-1])
    return Summary(
        dataset.format,
        len(samples),
        counts.count(0),
        len(labels),
        sum(len(sample.ignored) for sample in samples),
        dict(zip(names, boxes.tolist(), strict=True)),
        dict(zip(names, images.tolist(), strict=True)),
        {
            name: tuple(np.quantile(own, (0, 0.5, 1)).round(1).tolist())
            for name, own in zip(names, by_class, strict=False)
            if len(own)
        },
        count_by_size(samples),
        {name: len(members) for name, members in dataset.splits.items()},
        dataset.errors + dataset.problems,
        len(dataset.errors),
    )
