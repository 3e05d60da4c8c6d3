"""Launches csrc/cpu/pfem_*.cpp."""

from typing import Any

import torch
from torch import Tensor

from rsfast.ops.kernels import cpu_kernels
from rsfast.ops.layout import as_float32, streamable


def pfem_gate(x: Tensor, first: Tensor, second: Tensor, *rest: Any) -> None:
    *parameters, eps, y, moments, pooled, peaks = rest
    cpu_kernels().pfem_forward(
        [streamable(m, y) for m in (x, first, second)],
        as_float32(parameters),
        eps,
        y,
        (moments, pooled, peaks),
        torch.get_num_threads(),
    )


def pfem_gate_backward(
    dy: Tensor,
    maps: list[Tensor],
    parameters: list[Tensor | None],
    saved: list[Tensor],
    *outputs: Tensor,
) -> None:
    *d_maps, d_parameters = outputs
    cpu_kernels().pfem_backward(
        streamable(dy, d_maps[0]),
        [streamable(m, d_maps[0]) for m in maps],
        as_float32(parameters),
        [t.contiguous() for t in saved],
        d_maps,
        d_parameters,
        torch.get_num_threads(),
    )
