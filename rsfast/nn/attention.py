"""The attention blocks of RS-FeatFuseNet and FESSD. Each maps (B, C, H, W) to (B, C, H, W)."""

import torch
from torch import Tensor, nn

from rsfast import ops
from rsfast.ops.checks import check_map
from rsfast.ops.layout import memory_format


def _check_split(channels: int, parts: int, name: str) -> None:
    if channels < 1 or parts < 1 or channels % parts:
        raise ValueError(f"{channels} channels do not split into {parts} {name}.")


class EMA(nn.Module):
    """Efficient multi-scale attention within `factor` groups of channels (Ouyang et al., 2023).

    The layers have the authors' names, so their checkpoints load.
    """

    def __init__(self, channels: int, *, factor: int = 32) -> None:
        super().__init__()
        _check_split(channels, factor, "groups")
        self.groups = factor
        k = channels // factor
        self.gn = nn.GroupNorm(k, k)
        self.conv1x1 = nn.Conv2d(k, k, 1)
        self.conv3x3 = nn.Conv2d(k, k, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return ops.ema(x, self.groups, self.gn, self.conv1x1, self.conv3x3)

    def extra_repr(self) -> str:
        return f"factor={self.groups}"


class MHSA(nn.Module):
    """Self-attention over all positions, with no position code, norm or dropout."""

    def __init__(self, channels: int, heads: int = 4) -> None:
        super().__init__()
        _check_split(channels, heads, "heads")
        self.heads = heads
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return ops.self_attention(x, self.heads, self.qkv, self.proj)

    def extra_repr(self) -> str:
        return f"heads={self.heads}"


class ESHA(nn.Module):
    """Multi-scale local attention followed by global self-attention.

    With `residual`, the input is added and the block starts as the identity.
    """

    def __init__(
        self, channels: int, heads: int = 4, *, factor: int = 32, residual: bool = False
    ) -> None:
        super().__init__()
        self.residual = residual
        self.ema = EMA(channels, factor=factor)
        self.mhsa = MHSA(channels, heads)
        if residual:
            nn.init.zeros_(self.mhsa.proj.weight)
            nn.init.zeros_(self.mhsa.proj.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.mhsa(self.ema(x))
        return x + y if self.residual else y

    def extra_repr(self) -> str:
        return f"residual={self.residual}"


class SAM(nn.Module):
    """Unscaled self-attention over all positions, added with a weight `gamma` that starts at 0.

    Queries and keys have an eighth of the channels. Values pass depthwise 3x3 and 5x5 convolutions.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        _check_split(channels, 1, "head")
        self.query_key = nn.Conv2d(channels, 2 * max(1, channels // 8), 1)
        self.value = nn.Conv2d(channels, channels, 1)
        self.value3x3 = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.value5x5 = nn.Conv2d(channels, channels, 5, padding=2, groups=channels)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        check_map("SAM", x, self.value.in_channels)
        value = pixels = x.contiguous(memory_format=torch.channels_last)  # as the tokens will be
        for conv in (self.value, self.value3x3, self.value5x5):
            value = ops.convolution(value, conv)
        parts = [ops.convolution(pixels, self.query_key), value]
        tokens = torch.cat([part.permute(0, 2, 3, 1) for part in parts], dim=3).flatten(1, 2)
        attended = ops.attention(tokens, 1, value_channels=value.shape[1], scale=1.0)
        attended = attended.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        y = torch.addcmul(pixels, attended, self.gamma.to(x.dtype))
        return y.contiguous(memory_format=memory_format(x))
