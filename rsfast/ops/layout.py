"""Memory layouts of (B, C, H, W) maps, and of what the C++ kernels read."""

from collections.abc import Iterable

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Whether channels are neighbours in memory. A channel slice of such a map counts."""
    return x.shape[1] > 1 and x.stride(1) == 1


def memory_format(x: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(x) else torch.contiguous_format


def empty_map(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A dense map with the shape and format of `like`."""
    return torch.empty_like(like, dtype=dtype, memory_format=memory_format(like))


def position_stride(x: Tensor) -> int:
    return x.stride(3 if x.shape[3] > 1 else 2)


def streamable_as(x: Tensor, layout: torch.memory_format) -> Tensor:
    """x in this format, with H and W merging into one stride. Channel slices are not copied."""
    _, channels, height, width = x.shape
    merges = height == 1 or width == 1 or x.stride(2) == width * x.stride(3)
    if layout is torch.channels_last:
        adjacent = channels == 1 or x.stride(1) == 1
    else:
        adjacent = height * width == 1 or position_stride(x) == 1
    return x if merges and adjacent else x.clone(memory_format=layout)


def streamable(x: Tensor, like: Tensor) -> Tensor:
    return x if x.stride() == like.stride() else streamable_as(x, memory_format(like))


def as_float32(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    """Parameters and statistics as the C++ kernels read them."""
    return [t if t is None else t.float().contiguous() for t in tensors]
