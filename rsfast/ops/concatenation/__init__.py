"""Concatenation along the channels without copies. It serves rsfast's own blocks, in eager mode.

Kernels write their results straight into slices of one buffer, and their gradients are slices of
the buffer's. Slice assignment would trip autograd's version counter, so each slice is a `.data`
with a counter of its own. That is safe while a slice is written once and no other code sees it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rsfast.ops.backend import use_kernel
from rsfast.ops.concatenation.sums import sum_maps
from rsfast.ops.layout import is_channels_last, memory_format

# Takes a map, and gives the memory for a result of the same shape, dtype and format.
Slot = Callable[[Tensor], Tensor]


def runs_eagerly(x: Tensor) -> bool:
    """Whether x goes to the kernels, and no compiler looks on."""
    return not torch.compiler.is_compiling() and use_kernel(x, "triton")


class Concatenation:
    """Parts of these widths. The first to take its slot sets the buffer's dtype and format."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths, self.starts = widths, [0, *accumulate(widths)]
        self.buffer: Tensor | None = None

    def slot(self, index: int) -> Slot:
        return partial(self._slice, index)

    def _slice(self, index: int, like: Tensor) -> Tensor:
        if self.buffer is None:
            shape = (like.shape[0], self.starts[-1], *like.shape[2:])
            self.buffer = torch.empty(
                shape, dtype=like.dtype, device=like.device, memory_format=memory_format(like)
            )
        place = self.buffer[:, self.starts[index] : self.starts[index + 1]].data
        if place.shape != like.shape:
            raise ValueError(
                f"A map of {tuple(like.shape)} cannot join one of {tuple(place.shape)}."
            )
        return place

    def branch(self, part: Tensor, channels: int) -> tuple[Tensor, Tensor]:
        """The part, for `join` alone, and its last channels, for any other use."""
        if not part.requires_grad:
            return part, part[:, -channels:]
        return _Branch.apply(part, channels)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Parts that did not take their slots are copied in."""
        if self.buffer is None or any(part.dtype is not self.buffer.dtype for part in parts):
            return torch.cat(tuple(parts), dim=1)
        return _Join.apply(self, *parts)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Any, *parts: Tensor) -> Tensor:
        for index, part in enumerate(parts):
            place = whole._slice(index, part)
            if part.untyped_storage() is not place.untyped_storage():
                place.copy_(part)
        ctx.widths = whole.widths
        return whole.buffer.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split_with_sizes(ctx.widths, dim=1)


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, channels: int) -> tuple[Tensor, Tensor]:
        return part.data, part[:, -channels:].data

    @staticmethod
    def backward(ctx: Any, d_part: Tensor, d_last: Tensor) -> tuple[Tensor, None]:
        others = d_part.shape[1] - d_last.shape[1]
        if torch.is_grad_enabled():
            return d_part + F.pad(d_last, (0, 0, 0, 0, others, 0)), None
        last = d_part[:, others:].data  # of the joined gradient, which nothing else reads
        sum_maps([last, d_last], in_place=True)
        return d_part, None


def fork(x: Tensor) -> tuple[Tensor, Tensor]:
    """x for two uses, whose gradients a kernel adds."""
    return _Fork.apply(x) if x.requires_grad and x.is_cpu and runs_eagerly(x) else (x, x)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[...], x[...]

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return sum_maps([first, second])


def upsample_onto(small: Tensor, large: Tensor) -> Tensor:
    """`small` at twice its size, then `large`. A last odd row or column is cropped."""
    doubles = large.shape[2:] == (2 * small.shape[2], 2 * small.shape[3])
    if runs_eagerly(large) and doubles and is_channels_last(large) and small.dtype is large.dtype:
        whole = Concatenation([small.shape[1], large.shape[1]])
        whole.slot(1)(large)
        return whole.join([_Double.apply(small, whole), large])
    doubled = F.interpolate(small, scale_factor=2.0)[:, :, : large.shape[2], : large.shape[3]]
    return torch.cat([doubled, large], dim=1)


def _squares(x: Tensor) -> Tensor:
    """(B, C, H / 2, 2, W / 2, 2)."""
    return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, small: Tensor, whole: Any) -> Tensor:
        doubled = whole.buffer[:, : small.shape[1]].data
        _squares(doubled).copy_(small[:, :, :, None, :, None])
        return doubled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if gradient.is_cpu:
            return sum_maps([gradient[:, :, i::2, j::2] for i in (0, 1) for j in (0, 1)]), None
        # With the channels last, so that the sum has them last too.
        return _squares(gradient).movedim(1, -1).sum((2, 4)).movedim(-1, 1), None
