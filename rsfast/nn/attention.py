"""The attention blocks of RS-FeatFuseNet. Each maps (B, C, H, W) to (B, C, H, W)."""

from torch import Tensor, nn

from rsfast import ops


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
