"""Launches EMA's Triton kernels: one forward, and one backward with a sum over the groups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.ema.triton_backward import backward_kernel
from rsfast.ops.ema.triton_forward import forward_kernel
from rsfast.ops.triton_common import ceil_div, power_of_two


def ema(x: Tensor, *rest: Any) -> None:
    *parameters, eps, y = rest
    _launch(forward_kernel, (y, y.stride()), x, parameters, eps, backward=False)


def ema_backward(
    dy: Tensor, x: Tensor, parameters: list[Tensor], eps: float, dx: Tensor, d_parameters: Tensor
) -> None:
    programs = x.shape[0] * x.shape[1] // parameters[0].shape[0]
    per_group = d_parameters.new_empty(programs, d_parameters.shape[0])
    own = (dy, dy.stride(), dx, dx.stride(), per_group)
    _launch(backward_kernel, own, x, parameters, eps, backward=True)
    torch.sum(per_group, 0, out=d_parameters)


def _launch(
    kernel: Any,
    own_arguments: Sequence[Any],
    x: Tensor,
    parameters: Sequence[Tensor],
    eps: float,
    backward: bool,
) -> None:
    batch, channels, height, width = x.shape
    k = parameters[0].shape[0]
    programs, padded = batch * channels // k, power_of_two(k)
    taps = parameters[4].flatten(2)  # a view in either memory format
    weights = [taps if i == 4 else p.contiguous() for i, p in enumerate(parameters)]
    # In entries of k floats: taps and two strip tables; backward, their gradients and two planes.
    entries = 9 + 2 * (height + width)
    if backward:
        entries = 2 * entries + ceil_div(2 * height * width, k)
    scratch = x.new_empty(programs * entries * k, dtype=torch.float32)
    # Large groups are few, so each program takes as many warps as its registers allow.
    warps = 4 if height * width * k <= 8192 else 8 if backward else 16
    positions = max(1, min(256 * warps // padded, 64 * warps))
    along = min(positions, 8 if warps == 4 else 16)
    kernel[(programs,)](
        *own_arguments,
        *(x, x.stride(), (*weights, *taps.stride()), scratch, entries),
        *(channels // k, height, width, eps, k, padded, positions // along, along),
        num_warps=warps,
        num_stages=1,
    )
