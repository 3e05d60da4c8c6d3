"""Which labelled box each detection stands for, at an IoU of 0.5, by COCO's greedy rule."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rsfast.data import Sample
from rsfast.data.windows import areas, shared_areas

LEAST_IOU, PAIRS_AT_ONCE = 0.5, 1 << 20
UNMATCHED, IGNORED = -1, -2


class Claims(NamedTuple):
    """One image's detections, best first, with the data's numbers for the classes."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def match(claims: Claims, sample: Sample) -> np.ndarray:
    """For each detection, its box of the same class, or UNMATCHED, or IGNORED."""
    owners = np.full(len(claims.labels), UNMATCHED)
    _take(owners, claims, sample, np.ones(len(sample.labels), bool), same_class=True)
    regions = sample.ignored
    for rows, overlaps in _overlaps(claims.boxes, regions[:, :4]):
        inside = overlaps >= LEAST_IOU * areas(claims.boxes[rows])[:, None]
        inside &= (overlaps > 0) & (claims.labels[rows, None] == regions[:, 4])
        owners[rows][inside.any(1) & (owners[rows] == UNMATCHED)] = IGNORED
    return owners


def match_across_classes(claims: Claims, sample: Sample, owners: np.ndarray) -> np.ndarray:
    """Gives the boxes that `match` left over to the detections that it left over."""
    owners, free = owners.copy(), np.ones(len(sample.labels), bool)
    free[owners[owners >= 0]] = False
    _take(owners, claims, sample, free, same_class=False)
    return owners


def _take(
    owners: np.ndarray, claims: Claims, sample: Sample, free: np.ndarray, same_class: bool
) -> None:
    own_areas, their_areas = areas(claims.boxes), areas(sample.boxes)
    for rows, overlaps in _overlaps(claims.boxes, sample.boxes):
        ious = overlaps / (own_areas[rows, None] + their_areas - overlaps)
        if same_class:
            ious *= claims.labels[rows, None] == sample.labels
        for row in np.flatnonzero((ious.max(1) >= LEAST_IOU) & (owners[rows] == UNMATCHED)):
            open_ious = ious[row] * free
            best = len(free) - 1 - open_ious[::-1].argmax()  # the last of equals, as COCO takes
            if open_ious[best] >= LEAST_IOU:
                owners[rows.start + row], free[best] = best, False


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """The areas that each pair shares, for some of `boxes` at a time."""
    step = max(1, PAIRS_AT_ONCE // max(1, len(others)))
    for start in range(0, len(boxes) if len(others) else 0, step):
        yield slice(start, start + step), shared_areas(boxes[start : start + step, None], others)
