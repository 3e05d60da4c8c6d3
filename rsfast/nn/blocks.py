"""YOLOv8's building blocks. Their parameters have the names that YOLOv8 checkpoints use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast import ops
from rsfast.nn.pfem import PFEM
from rsfast.ops.checks import is_plain
from rsfast.ops.concatenation import Concatenation, Slot, fork, runs_eagerly


def _itself(x: Tensor) -> Tensor:
    return x


class ConvBNAct(nn.Module):
    """Convolution without bias, batch norm and an activation of ops.norm_act.

    Padding keeps the size at stride 1. A call may pass a `residual` to add to the result. `into` is
    for rsfast's blocks.
    """

    activation = "silu"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int] = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        dilation: int = 1,
        activation: str = activation,
    ) -> None:
        super().__init__()
        height, width = (kernel_size,) * 2 if isinstance(kernel_size, int) else kernel_size
        padding = (dilation * (height // 2), dilation * (width // 2))
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False
        )
        self.bn = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.activation = activation

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        residual_first: bool = False,
        into: Slot | None = None,
    ) -> Tensor:
        x = ops.convolution(x, conv := self.conv)
        if into is None and not torch.is_grad_enabled() and x.is_cpu and is_plain(conv, nn.Conv2d):
            into = _itself  # no other code has seen it
        return ops.norm_act(
            x,
            self.bn,
            residual,
            activation=self.activation,
            residual_first=residual_first,
            into=into,
        )

    def extra_repr(self) -> str:
        return self.activation


class Conv(nn.Module):
    """A convolution with bias, then a ReLU if `relu`."""

    def __init__(self, conv: nn.Conv2d, *, relu: bool = False) -> None:
        super().__init__()
        self.conv, self.relu = conv, relu

    def forward(self, x: Tensor) -> Tensor:
        y = ops.convolution(x, self.conv)
        # A hook may have kept y.
        return F.relu(y, inplace=is_plain(self.conv, nn.Conv2d)) if self.relu else y

    def extra_repr(self) -> str:
        return "relu" if self.relu else ""


class Bottleneck(nn.Module):
    """Two 3x3 blocks, after a PFEM if `pfem`, and added to the input if `shortcut`.

    In YOLOv5, the first block's `first_size` is 1.
    """

    def __init__(
        self, channels: int, shortcut: bool = False, *, pfem: bool = False, first_size: int = 3
    ) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.pfem = PFEM(channels) if pfem else nn.Identity()
        self.cv1 = ConvBNAct(channels, channels, first_size)
        self.cv2 = ConvBNAct(channels, channels, 3)

    def forward(self, x: Tensor, *, into: Slot | None = None) -> Tensor:
        x, residual = fork(x) if self.shortcut else (x, None)
        y = self.cv1(self.pfem(x))
        if is_plain(self.cv2, ConvBNAct):
            return self.cv2(y, residual, into=into)
        return self.cv2(y) if residual is None else residual + self.cv2(y)


class C2f(nn.Module):
    """Two halves, a chain of `depth` bottlenecks from the second, and a 1x1 block over them all.

    With `pfem`, it is RS-FeatFuseNet's improved C2f.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int = 1,
        shortcut: bool = False,
        *,
        pfem: bool = False,
    ) -> None:
        super().__init__()
        half = out_channels // 2
        self.cv1 = ConvBNAct(in_channels, 2 * half)
        self.cv2 = ConvBNAct((2 + depth) * half, out_channels)
        self.m = nn.ModuleList(Bottleneck(half, shortcut, pfem=pfem) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        if not (runs_eagerly(x) and is_sealed(self)):
            maps = list(self.cv1(x).chunk(2, dim=1))
            for bottleneck in self.m:
                maps.append(bottleneck(maps[-1]))
            return self.cv2(torch.cat(maps, dim=1))

        half = self.cv1.conv.out_channels // 2
        whole, parts = Concatenation([2 * half] + [half] * len(self.m)), []
        y = self.cv1(x, into=whole.slot(0))
        for index, bottleneck in enumerate(self.m, start=1):
            part, y = whole.branch(y, half)
            parts.append(part)
            y = bottleneck(y, into=whole.slot(index))
        return self.cv2(whole.join([*parts, y]))


_SEALED = {ConvBNAct, Bottleneck, PFEM, nn.Conv2d, nn.BatchNorm2d, nn.ModuleList, nn.Identity}


def is_sealed(block: nn.Module) -> bool:
    """Whether only known layers, and no hook, can see the maps inside a block."""
    return all(
        type(layer) in _SEALED and is_plain(layer, type(layer)) and is_sealed(layer)
        for layer in block._modules.values()
        if layer is not None
    )


class SPPF(nn.Module):
    """A 1x1 block to half width, three chained 5x5 max-pools, and a 1x1 block over all four."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = in_channels // 2
        self.cv1 = ConvBNAct(in_channels, half)
        self.cv2 = ConvBNAct(4 * half, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.cv1(x)]
        for _ in range(3):
            maps.append(F.max_pool2d(maps[-1], 5, stride=1, padding=2))
        return self.cv2(torch.cat(maps, dim=1))
