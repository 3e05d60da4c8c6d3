"""Cuts a scene's detections and labels into small groups that cannot affect one another.

Matching compares every detection with every box of an image, which a scene could not afford.
"""

import numpy as np

from rsfast.data import Sample
from rsfast.data.windows import cores, meeting
from rsfast.evaluation.matching import Claims

MOST_PAIRS, BOXES_A_PART = 1 << 20, 32


def independent_parts(claims: Claims, sample: Sample) -> list[tuple[Claims, Sample]]:
    labelled = len(sample.labels)
    if len(claims.labels) * (labelled + len(sample.ignored)) <= MOST_PAIRS:
        return [(claims, sample)]
    # A match needs an IoU of 0.5, or half of the detection inside an ignored region.
    found, truth = meeting(cores(claims.boxes), cores(sample.boxes))
    groups = _components(found, truth, len(claims.labels), labelled)
    order = np.argsort(groups[1], kind="stable")
    firsts = np.searchsorted(groups[1][order], groups[1][order])
    part_of = np.full(labelled + 1, -1)  # by group. Detections near no box come first.
    part_of[groups[1][order]] = firsts // BOXES_A_PART
    owners, box_owners = part_of[groups[0]], part_of[groups[1]]
    lone = np.flatnonzero(owners < 0)
    lone = lone[np.argsort(claims.boxes[lone, 1], kind="stable")]
    owners[lone] = part_of.max() + 1 + np.arange(len(lone)) // (8 * BOXES_A_PART)
    count = max(owners.max(), box_owners.max(initial=0)) + 1

    # Regions take any number of detections, so each part gets those that it may need.
    inside, regions = meeting(cores(claims.boxes), sample.ignored[:, :4])
    needs = np.unique(np.column_stack([owners[inside], regions]), axis=0)
    return [
        (
            Claims(*(column[own] for column in claims)),
            Sample(
                sample.image,
                sample.boxes[boxes],
                sample.labels[boxes],
                sample.ignored[needs[rows, 1]],
            ),
        )
        for own, boxes, rows in zip(
            *(_members(x, count) for x in (owners, box_owners, needs[:, 0])), strict=True
        )
    ]


def _components(
    found: np.ndarray, truth: np.ndarray, detections: int, boxes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The group of each detection and each box: its lowest box, or `boxes` if it has none."""
    groups = np.arange(boxes)
    while True:
        lowest = np.full(detections, boxes)
        np.minimum.at(lowest, found, groups[truth])
        if (lowest[found] == groups[truth]).all():
            return lowest, groups
        np.minimum.at(groups, groups[truth], lowest[found])
        while (groups != groups[groups]).any():
            groups = groups[groups]


def _members(owners: np.ndarray, count: int) -> list[np.ndarray]:
    """Each part's indices, in their order."""
    return np.split(
        np.argsort(owners, kind="stable"), np.bincount(owners, minlength=count).cumsum()[:-1]
    )
