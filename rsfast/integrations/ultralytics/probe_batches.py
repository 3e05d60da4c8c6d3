"""Random outputs of a head, with labels, on which the fused loss must match Ultralytics'."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.detection_loss.predictions import BINS

Batch = tuple[dict[str, Any], dict[str, Tensor]]  # as their head and their loader give them
Probe = Callable[[list[int], int, torch.device], Batch]  # (strides, classes, device)

IMAGES = 3  # the second is empty


def compact_boxes(count: int, strides: list[int], classes: int, device: torch.device) -> Batch:
    """They overlap, and are from 3 to 300 px wide."""
    sizes = 3 * 100 ** torch.rand(count, 1) * (0.6 + 0.4 * torch.rand(count, 2))
    return _batch(sizes, (384, 320), (9, 9), strides, classes, device)


def long_boxes(strides: list[int], classes: int, device: torch.device) -> Batch:
    """As of bridges and ships: on both sides of the longest that each level's bins can reach."""
    lengths = 20 * strides[0] * (2 * strides[-1] / strides[0]) ** torch.rand(150, 1)
    thicknesses = 2 * (0.75 * strides[-1]) ** torch.rand(150, 1)
    extent = (40 * strides[-1], 3 * strides[-1])
    sizes = torch.cat([lengths, thicknesses], dim=1)
    return _batch(sizes, extent, (40, 2), strides, classes, device)


def _batch(
    sizes: Tensor,
    extent: tuple[int, int],
    reach: tuple[int, int],
    strides: list[int],
    classes: int,
    device: torch.device,
) -> Batch:
    """Each pair is across and down. `reach` is the most bins that a predicted side aims for."""
    width, height = (-(-side // strides[-1]) * strides[-1] for side in extent)
    maps = [torch.empty(IMAGES, 0, height // s, width // s, device=device) for s in strides]
    anchors, count = sum(x.shape[2] * x.shape[3] for x in maps), len(sizes)
    sizes = sizes / torch.tensor([width, height])
    centres = sizes / 2 + (1 - sizes) * torch.rand(count, 2)
    peaks = torch.tensor(2 * reach).view(4, 1, 1) * torch.rand(IMAGES, 4, 1, anchors) ** 3
    box_logits = -(torch.arange(BINS)[:, None] - peaks).abs().flatten(1, 2) * 2
    class_logits = 2 * torch.randn(IMAGES, classes, anchors) - 3
    labels = {
        "batch_idx": 2.0 * (torch.arange(count) >= count // 4),
        "cls": torch.randint(classes, (count, 1)).float(),
        "bboxes": torch.cat([centres, sizes], dim=1),
    }
    logits = {"boxes": box_logits, "scores": class_logits}
    head = {name: t.to(device).requires_grad_() for name, t in logits.items()}
    return {**head, "feats": maps}, {name: t.to(device) for name, t in labels.items()}


PROBES: list[Probe] = [long_boxes, *(partial(compact_boxes, count) for count in (60, 1, 0))]
