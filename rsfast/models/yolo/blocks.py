"""The blocks of the hosts other than YOLOv8."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from rsfast.nn import Bottleneck, ConvBNAct
from rsfast.nn.blocks import is_sealed
from rsfast.ops.checks import is_plain
from rsfast.ops.concatenation import Concatenation, fork, runs_eagerly


class Residual(nn.Sequential):
    """Its layers in a row, added to the input if `shortcut`."""

    def __init__(self, *layers: nn.Module, shortcut: bool = True) -> None:
        super().__init__(*layers)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        if not self.shortcut:
            return super().forward(x)
        (*first, last), (x, residual) = self, fork(x)
        for layer in first:
            x = layer(x)
        return last(x, residual) if is_plain(last, ConvBNAct) else residual + last(x)


class C3(nn.Module):
    """YOLOv5's block: a chain of bottlenecks beside a 1x1 block, and a 1x1 block over both."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int = 1,
        shortcut: bool = False,
        bottleneck: Callable[[int, bool], nn.Module] = partial(Bottleneck, first_size=1),  # noqa: B008
    ) -> None:
        super().__init__()
        half = out_channels // 2
        self.cv1, self.cv2 = ConvBNAct(in_channels, half), ConvBNAct(in_channels, half)
        self.cv3 = ConvBNAct(2 * half, out_channels)
        self.m = nn.ModuleList(bottleneck(half, shortcut) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        (*first, last), (x, beside) = self.m, fork(x)
        y = self.cv1(x)
        for bottleneck in first:
            y = bottleneck(y)
        if not (runs_eagerly(x) and is_sealed(self)):
            return self.cv3(torch.cat([last(y), self.cv2(beside)], dim=1))
        whole = Concatenation([y.shape[1]] * 2)
        parts = [last(y, into=whole.slot(0)), self.cv2(beside, into=whole.slot(1))]
        return self.cv3(whole.join(parts))


class GhostConv(nn.Module):
    """Half of the channels from a convolution, and the rest from a depthwise 5x5 of those."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        activation: str = "silu",
    ) -> None:
        super().__init__()
        half = out_channels // 2
        self.cv1 = ConvBNAct(in_channels, half, kernel_size, stride, activation=activation)
        self.cv2 = ConvBNAct(half, half, 5, groups=half, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        y, source = fork(self.cv1(x))
        return torch.cat([y, self.cv2(source)], dim=1)


def _ghost_bottleneck(channels: int, _shortcut: bool) -> Residual:
    """It always has the shortcut."""
    half = channels // 2
    return Residual(GhostConv(channels, half), GhostConv(half, channels, activation="identity"))


ghost_c3 = partial(C3, bottleneck=_ghost_bottleneck)
