"""FESSD's convolutional modules. Each maps (B, C, H, W) to (B, C, H, W)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.nn.blocks import Conv, ConvBNAct
from rsfast.ops.checks import check_map
from rsfast.ops.layout import memory_format

GROUPS = 2  # the paper's grouped convolutions have half the parameters of dense ones
_block = partial(ConvBNAct, activation="relu")
_linear = partial(ConvBNAct, activation="identity")


def _share(channels: int, divisor: int) -> int:
    """About channels / divisor, in whole groups."""
    if channels < 1:
        raise ValueError(f"A module needs at least one channel, not {channels}.")
    return GROUPS * -(-channels // (divisor * GROUPS))


class SFE(nn.Module):
    """Shallow feature enhancement: three narrow branches, projected onto a 1x1 shortcut.

    After a 1x1 block each, they are a dilated 3x3, grouped 1x3 and 3x1, and grouped 1x5 and 5x1.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = _share(channels, 8)
        self.narrow = _block(channels, 3 * width)  # the three branches' 1x1 blocks side by side
        strips = (
            nn.Sequential(*(_block(width, width, size, groups=GROUPS) for size in ((1, k), (k, 1))))
            for k in (3, 5)
        )
        self.branches = nn.ModuleList([_block(width, width, 3, dilation=2), *strips])
        self.shortcut = _linear(channels, channels)
        self.project = _block(3 * width, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.narrow(x).chunk(3, dim=1)
        found = [branch(part) for branch, part in zip(self.branches, parts, strict=True)]
        y = self.project(torch.cat(found, dim=1), self.shortcut(x), residual_first=True)
        return y.contiguous(memory_format=memory_format(x))


class DFE(nn.Module):
    """Deep feature enhancement: dual-path steps of 1x1, grouped 3x3 and 1x1, and a last 1x1.

    A step reads both paths. It adds to the residual path, and lengthens the dense one.
    """

    def __init__(self, channels: int, steps: int = 3) -> None:
        super().__init__()
        width, growth = _share(channels, 4), _share(channels, 16)
        self.steps = nn.ModuleList(
            nn.Sequential(
                _block(channels + step * growth, width),
                _block(width, width, 3, groups=GROUPS),
                _linear(width, channels + growth),
            )
            for step in range(steps)
        )
        self.restore = _block(channels + steps * growth, channels)
        self.widths = [channels, growth]

    def forward(self, x: Tensor) -> Tensor:
        both = residual = x
        dense: list[Tensor] = []
        for step in self.steps:
            change, extension = step(both).split(self.widths, dim=1)
            residual, dense = residual + change, [*dense, extension]
            both = torch.cat([residual, *dense], dim=1)
        return self.restore(both).contiguous(memory_format=memory_format(x))


class FPAM(nn.Module):
    """Feature pyramid attention: four narrow halvings, summed onto a 1x1 convolution of the input.

    From fine to coarse, they are widened again by 3x3, 5x5, 7x7 and 9x9 convolutions.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = _share(channels, 16)
        self.direct = Conv(nn.Conv2d(channels, channels, 1))
        self.levels = nn.ModuleList(
            Conv(nn.Conv2d(inputs, width, 3, padding=1), relu=True)
            for inputs in (channels, width, width, width)
        )
        self.scales = nn.ModuleList(
            Conv(nn.Conv2d(width, channels, size, padding=size // 2)) for size in (3, 5, 7, 9)
        )
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        check_map("FPAM", x, self.channels)
        level, maps = x, [self.direct(x)]
        for halved, scale in zip(self.levels, self.scales, strict=True):
            level = halved(F.max_pool2d(level, 2, ceil_mode=True))
            maps.append(scale(level))
        y = maps.pop()
        for finer in reversed(maps):
            y = finer + F.interpolate(y, finer.shape[2:])
        return y.contiguous(memory_format=memory_format(x))
