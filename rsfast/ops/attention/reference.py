"""Multi-head attention by its formula, and the packing of q, k and v."""

from torch import Tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, N, heads x width) -> a (B, heads, N, width) view."""
    return x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def unpack(qkv: Tensor, heads: int, value_channels: int) -> list[Tensor]:
    """Views of q, k and v, each (B, heads, N, width)."""
    key_channels = (qkv.shape[2] - value_channels) // 2
    parts = qkv.split([key_channels, key_channels, value_channels], dim=2)
    return [split_heads(part, heads) for part in parts]


def attention(qkv: Tensor, heads: int, value_channels: int, scale: float) -> Tensor:
    q, k, v = unpack(qkv, heads, value_channels)
    # q is scaled first, since the bare product can overflow float16.
    return merge_heads(((q * scale) @ k.transpose(2, 3)).softmax(3) @ v)
