"""Greedy non-maximum suppression by its definition."""

import torch
from torch import Tensor


def suppress_overlaps(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Whether each box is kept, given those of each label best first."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    waiting, kept = torch.arange(len(boxes)), torch.zeros(len(boxes), dtype=torch.bool)
    while len(waiting):
        best, rest = waiting[0], waiting[1:]
        kept[best] = True
        sides = boxes[rest, 2:].minimum(boxes[best, 2:]) - boxes[rest, :2].maximum(boxes[best, :2])
        overlap = sides.clamp(min=0).prod(1)
        iou = overlap / (areas[best] + areas[rest] - overlap)
        waiting = rest[~((iou > iou_threshold) & (labels[rest] == labels[best]))]
    return kept
