"""YOLOv8's anchor-free head, and the decoding of its outputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rsfast.nn import ConvBNAct

BINS = 16  # a side's distance is a distribution over 0..15 strides
BOX_WIDTH = 4 * BINS


class Level(NamedTuple):
    stride: int
    height: int
    width: int


class Predictions(NamedTuple):
    """The head's logits. Anchors are cell centres, level by level and row by row."""

    box_logits: Tensor  # (B, anchors, 4 x BINS): left, top, right, bottom
    class_logits: Tensor  # (B, anchors, classes)
    levels: list[Level]

    @property
    def dtype(self) -> torch.dtype:
        """Box arithmetic is float32 at least."""
        return torch.promote_types(self.box_logits.dtype, torch.float32)

    def anchors(self) -> tuple[Tensor, Tensor]:
        """Centres in pixels (anchors, 2), and strides (anchors, 1)."""
        rows = []
        for stride, height, width in self.levels:
            ys, xs = (
                (torch.arange(n, device=self.box_logits.device).to(self.dtype) + 0.5) * stride
                for n in (height, width)
            )
            y, x = torch.meshgrid(ys, xs, indexing="ij")
            rows.append(torch.stack([x, y, torch.full_like(x, stride)], dim=2).flatten(0, 1))
        table = torch.cat(rows)
        return table[:, :2], table[:, 2:]

    def decode(self) -> Tensor:
        """(B, 4 + classes, anchors): cx, cy, w, h in pixels, then the scores."""
        corners = decode_boxes(self.box_logits.to(self.dtype), *self.anchors())
        low, high = corners[..., :2], corners[..., 2:]
        parts = [(low + high) / 2, high - low, self.class_logits.to(self.dtype).sigmoid()]
        return torch.cat([part.transpose(1, 2) for part in parts], dim=1)


def decode_boxes(logits: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """(..., 4 x BINS) logits -> (..., 4) x1, y1, x2, y2 in pixels."""
    bins = torch.arange(BINS, device=logits.device).to(logits.dtype)
    # A sum, because autocast would run a matrix product in 16 bits.
    sides = (logits.unflatten(-1, (4, BINS)).softmax(-1) * bins).sum(-1) * strides
    return torch.cat([centres - sides[..., :2], centres + sides[..., 2:]], dim=-1)


class Head(nn.Module):
    """A box branch and a class branch on each map."""

    def __init__(self, widths: Sequence[int], strides: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.strides = tuple(strides)
        class_width = max(widths[0], min(num_classes, 100))
        self.boxes = nn.ModuleList(_branch(width, BOX_WIDTH, BOX_WIDTH, 2.0) for width in widths)
        # The class bias expects five objects on each level of a 640 px image.
        self.classes = nn.ModuleList(
            _branch(
                width, class_width, num_classes, math.log(5 / num_classes / (640 / stride) ** 2)
            )
            for width, stride in zip(widths, strides, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> Predictions:
        def per_anchor(branches: nn.ModuleList) -> Tensor:
            outputs = [branch(x) for branch, x in zip(branches, maps, strict=True)]
            return torch.cat([y.permute(0, 2, 3, 1).flatten(1, 2) for y in outputs], dim=1)

        levels = [Level(s, *x.shape[2:]) for s, x in zip(self.strides, maps, strict=True)]
        return Predictions(per_anchor(self.boxes), per_anchor(self.classes), levels)


def _branch(in_channels: int, width: int, outputs: int, bias: float) -> nn.Sequential:
    last = nn.Conv2d(width, outputs, 1)
    last.bias = nn.Parameter(torch.full((outputs,), bias))
    return nn.Sequential(ConvBNAct(in_channels, width, 3), ConvBNAct(width, width, 3), last)
