"""The outputs of YOLOv8's head: their anchors, and their decoding into boxes."""

from typing import NamedTuple

import torch
from torch import Tensor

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

    def log_odds(self) -> Tensor:
        """(B, anchors, classes)."""
        return self.class_logits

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
