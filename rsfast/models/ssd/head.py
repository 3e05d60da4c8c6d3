"""SSD's head and its priors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rsfast.models.detector import Sizes, per_anchor
from rsfast.nn.blocks import Conv
from rsfast.ops.multibox_loss.predictions import PriorPredictions


class Level(NamedTuple):
    stride: int
    first_centre: int  # in pixels
    ratios: tuple[int, ...]  # each gives a wide prior and a tall one


# The last two come from convolutions without padding, which drop the outer cells of the one before.
LEVELS = (
    Level(8, 4, (2,)),
    Level(16, 8, (2, 3)),
    Level(32, 16, (2, 3)),
    Level(64, 32, (2, 3)),
    Level(64, 96, (2,)),
    Level(64, 160, (2,)),
)
SMALLEST, LARGEST = 0.05 * 300, 0.55 * 300  # s_min and s_max, in pixels at every image size
UNITS = 1024  # to a pixel. As integers, the priors' sizes survive a cast of the model to 16 bits.
OBJECT_CHANCE = 0.01  # at the start


def prior_sizes(index: int) -> list[tuple[float, float]]:
    """Widths and heights: two squares, the second halfway to the next level's, then the oblongs."""
    step = (LARGEST - SMALLEST) / (len(LEVELS) - 1)
    side = SMALLEST + step * index
    between = math.sqrt(side * (side + step))
    stretches = [ratio**power for ratio in LEVELS[index].ratios for power in (0.5, -0.5)]
    return [(side, side), (between, between), *((side * s, side / s) for s in stretches)]


class Head(nn.Module):
    """On each map, a 3x3 convolution for its priors' offsets, and one for their classes."""

    sizes: Tensor

    def __init__(self, widths: Sequence[int], num_classes: int) -> None:
        super().__init__()
        sizes = [prior_sizes(index) for index in range(len(LEVELS))]
        self.counts, self.widths = [len(level) for level in sizes], (4, 1 + num_classes)
        table = [[round(side * UNITS) for side in size] for level in sizes for size in level]
        self.register_buffer("sizes", torch.tensor(table))
        odds = num_classes * (1 - OBJECT_CHANCE) / OBJECT_CHANCE
        self.boxes, self.classes = (
            nn.ModuleList(_branch(w, bias * n) for w, n in zip(widths, self.counts, strict=True))
            for bias in ([0.0] * 4, [math.log(odds)] + [0.0] * num_classes)
        )

    def forward(self, maps: Sequence[Tensor]) -> PriorPredictions:
        boxes, classes = per_anchor(self, maps)
        return self.anchored(boxes, classes, [x.shape[2:] for x in maps])

    def anchored(self, boxes: Tensor, classes: Tensor, sizes: Sizes) -> PriorPredictions:
        priors = self.priors(sizes, torch.promote_types(boxes.dtype, torch.float32))
        return PriorPredictions(boxes, classes, priors)

    def priors(self, sizes: Sizes, dtype: torch.dtype) -> Tensor:
        """(priors, 4) x1, y1, x2, y2: level by level, row by row, then size by size."""
        halves = self.sizes.to(dtype) / (2 * UNITS)
        corners, found = torch.cat([-halves, halves], dim=1).split(self.counts), []
        for (stride, first, _), around, size in zip(LEVELS, corners, sizes, strict=True):
            ys, xs = (
                torch.arange(first, first + n * stride, stride, device=halves.device) for n in size
            )
            rows, columns = torch.meshgrid(ys, xs, indexing="ij")
            centres = torch.stack([columns, rows] * 2, dim=2)
            found.append((centres[:, :, None] + around).flatten(0, 2))
        return torch.cat(found)


def _branch(in_channels: int, bias: list[float]) -> Conv:
    conv = nn.Conv2d(in_channels, len(bias), 3, padding=1)
    nn.init.normal_(conv.weight, std=0.01)
    conv.bias = nn.Parameter(torch.tensor(bias))
    return Conv(conv)
