"""Task-aligned assignment of boxes to anchors, for the reference.

It works on a flat list of (box, anchor) candidates, so memory follows their number and never
batch x boxes x anchors. A `cell` is an anchor in one image: image x anchors + anchor.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rsfast.ops.box_loss.reference import iou_and_loss
from rsfast.ops.detection_loss.predictions import BINS, Level, Predictions, decode_boxes

ANCHORS_PER_BOX = 10
SCORE_POWER, OVERLAP_POWER = 0.5, 6.0
LONGEST_BOX = 2 * (BINS - 1)  # that an anchor can predict, in strides
MOST_WIDENING, OVER_ONE_CELL = 3, 1.001


class Assignment(NamedTuple):
    """One entry for each anchor that has a box."""

    cell: Tensor
    box: Tensor  # a row of the targets
    score: Tensor  # the target for that box's class


@torch.no_grad()
def assign(
    predictions: Predictions, images: Tensor, labels: Tensor, boxes: Tensor, lifts: bool = False
) -> Assignment:
    """Match the (T, 4) boxes, given each one's image and label."""
    centres, strides = predictions.anchors()
    box, anchor = _candidates(boxes, predictions.levels, lifts)
    cell = images[box] * len(centres) + anchor
    cells, slot = cell.unique(return_inverse=True)
    logits = predictions.box_logits.flatten(0, 1)[cells].to(predictions.dtype)
    predicted = decode_boxes(logits, centres[cells % len(centres)], strides[cells % len(centres)])
    overlap = (1 - iou_and_loss(predicted[slot], boxes[box], "ciou")[1]).clamp(min=0)
    score = predictions.class_logits.flatten(0, 1)[cell, labels[box]].to(overlap.dtype).sigmoid()
    metric = score**SCORE_POWER * overlap**OVERLAP_POWER

    # Anchors outside a box have a metric of 0 too, so a candidate with that metric ties with them
    # all: it ranks behind every lower anchor, and behind the higher ones that do score.
    scoring = (metric != 0).cumsum(0)
    scoring_later = scoring[torch.searchsorted(box, box, right=True) - 1] - scoring
    taken = _rank_within(box, metric).where(metric != 0, anchor + scoring_later) < ANCHORS_PER_BOX
    # An anchor taken twice goes to the box that it overlaps most, even one that passed it over.
    contested = torch.bincount(slot[taken], minlength=len(cells))[slot] > 1
    kept = taken & ~contested
    kept[contested] = _rank_within(slot[contested], overlap[contested]) == 0

    box, metric, overlap = box[kept], metric[kept], overlap[kept]
    best_metric, best_overlap = (
        values.new_zeros(len(boxes)).scatter_reduce(0, box, values, "amax")[box]
        for values in (metric, overlap)
    )
    return Assignment(cell[kept], box, metric * best_overlap / (best_metric + 1e-9))


def _candidates(
    boxes: Tensor, levels: Sequence[Level], lifts: bool = False
) -> tuple[Tensor, Tensor]:
    """The (box, anchor) pairs whose anchor lies strictly inside the box, in that order."""
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    # Sides are widened to the second stride, so that the smallest box has candidates too.
    least, finest = _lifted(high - low, levels) if lifts else (levels[1].stride, 0)
    centre = (low + high) / 2
    narrow = high - low < least
    low, high = (centre - least / 2).where(narrow, low), (centre + least / 2).where(narrow, high)

    table = torch.tensor([[n.stride, n.width, n.height] for n in levels], device=boxes.device)
    stride, size = table[:, :1], table[:, 1:]
    first = ((low / stride - 0.5).floor() + 1).clamp(min=0).minimum(size).long()  # (T, levels, 2)
    extent = ((high / stride - 0.5).ceil().clamp(min=0).minimum(size).long() - first).clamp(min=0)
    extent = extent * (stride >= finest)
    level_start = size.prod(1).cumsum(0) - size.prod(1)
    corner = (level_start + first[..., 1] * size[:, 0] + first[..., 0]).flatten()

    counts = extent.prod(2).flatten()
    window = torch.repeat_interleave(counts)  # one for each box and level
    within = torch.arange(len(window), device=boxes.device) - (counts.cumsum(0) - counts)[window]
    columns, row_length = extent[..., 0].flatten()[window], size[:, 0][window % len(levels)]
    return window // len(levels), corner[window] + within // columns * row_length + within % columns


def _lifted(sides: Tensor, levels: Sequence[Level]) -> tuple[Tensor, Tensor]:
    """For (T, 1, 2) sides: the least that each box's count as, and the finest stride that it takes.

    A long box needs a level whose bins reach its ends. If it is thinner than that level's cells, it
    is widened to hold a row of their centres, unless that would take it to three times its size.
    """
    thickness, length = sides.aminmax(dim=2, keepdim=True)
    needed = torch.full_like(length, levels[0].stride)
    for finer, level in pairwise(levels):
        outgrows = length > LONGEST_BOX * finer.stride
        needed[outgrows & (thickness > level.stride / MOST_WIDENING)] = level.stride
    least = (needed * OVER_ONE_CELL).clamp(min=levels[1].stride)
    return least, needed.where(thickness < least, 0)


def _rank_within(group: Tensor, value: Tensor) -> Tensor:
    """Each entry's place in its group, largest value first and ties to the earlier entry."""
    order = value.argsort(descending=True, stable=True)
    grouped, regrouping = group[order].sort(stable=True)
    place = torch.arange(len(group), device=group.device) - torch.searchsorted(grouped, grouped)
    return torch.empty_like(place).scatter(0, order[regrouping], place)
