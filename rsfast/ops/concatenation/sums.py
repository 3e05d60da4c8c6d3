"""Sums of gradients that are channel slices. On a CPU, PyTorch's add is slow on narrow ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rsfast.ops.layout import empty_map, is_channels_last
from rsfast.ops.operator import Operator


def sum_maps(maps: Sequence[Tensor], *, in_place: bool = False) -> Tensor:
    """Two or four maps of one shape and dtype. `in_place` adds the second of two to the first."""
    first = maps[0]
    if first.is_cpu and all(map(is_channels_last, maps)) and not torch.is_grad_enabled():
        total = first if in_place else empty_map(first)
        _sum_into(total, maps)
        return total
    return first.add_(maps[1]) if in_place else sum(maps[1:], first)


_sum_into = Operator(
    __package__, "sum_into(Tensor(a!) total, Tensor[] maps) -> ()", lambda *_: (), "cuda"
)
