"""YOLOv8's building blocks. Their parameters have the names that YOLOv8 checkpoints use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.nn.pfem import PFEM


class ConvBNAct(nn.Module):
    """Convolution without bias, batch norm and SiLU. Padding keeps the size at stride 1."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False
        )
        self.bn = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.bn(self.conv(x)), inplace=not torch.is_grad_enabled())


class Bottleneck(nn.Module):
    """Two 3x3 blocks, after a PFEM if `pfem`, and added to the input if `shortcut`."""

    def __init__(self, channels: int, shortcut: bool = False, *, pfem: bool = False) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.pfem = PFEM(channels) if pfem else nn.Identity()
        self.cv1 = ConvBNAct(channels, channels, 3)
        self.cv2 = ConvBNAct(channels, channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(self.pfem(x)))
        return x + y if self.shortcut else y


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
        maps = list(self.cv1(x).chunk(2, dim=1))
        for bottleneck in self.m:
            maps.append(bottleneck(maps[-1]))
        return self.cv2(torch.cat(maps, dim=1))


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
