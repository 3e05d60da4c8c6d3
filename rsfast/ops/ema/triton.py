"""Launches EMA's Triton kernels: one forward, and one backward with a sum over the groups."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rsfast.ops.ema.triton_backward import COLUMNS, backward_kernel, sum_rows_kernel
from rsfast.ops.ema.triton_forward import forward_kernel
from rsfast.ops.replay import launch, scratch
from rsfast.ops.triton_common import ALL_REGISTERS, ceil_div, power_of_two


def ema(x: Tensor, *rest: Any) -> None:
    *parameters, eps, y = rest
    _launch(forward_kernel, (x, y), (), parameters, eps)


def ema_backward(
    dy: Tensor, x: Tensor, parameters: list[Tensor], eps: float, dx: Tensor, d_parameters: Tensor
) -> None:
    programs = x.shape[0] * x.shape[1] // parameters[0].shape[0]
    columns = d_parameters.shape[0]
    per_group = scratch(x, programs * columns)
    _launch(backward_kernel, (x, dy, dx), (per_group,), parameters, eps)
    launch(
        sum_rows_kernel,
        ceil_div(columns, COLUMNS.value),
        per_group,
        d_parameters,
        programs,
        columns,
    )


def _launch(
    kernel: Any,
    maps: Sequence[Tensor],
    outputs: Sequence[Tensor],
    parameters: Sequence[Tensor],
    eps: float,
) -> None:
    x, backward = maps[0], kernel is backward_kernel
    batch, channels, height, width = x.shape
    k = parameters[0].shape[0]
    programs, padded = batch * channels // k, power_of_two(k)
    taps = parameters[4]
    if taps.stride(2) != 3 * taps.stride(3):  # in either memory format, the nine have one stride
        taps = taps.contiguous()
    weights = [taps if i == 4 else p.contiguous() for i, p in enumerate(parameters)]
    # In entries of k floats: taps and two strip tables; backward, their gradients and two planes.
    entries = 9 + 2 * (height + width)
    if backward:
        entries = 2 * entries + ceil_div(2 * height * width, k)
    if entries * k >= 2**31 or height * width > 2**30:
        raise ValueError(f"EMA's GPU kernel cannot index groups of {k} x {height} x {width}.")
    strided = [(m, m.stride()) for m in maps]
    wide = any(k * s[1] + height * s[2] + width * s[3] >= 2**31 for _, s in strided)
    # Large groups are few, so each program takes more warps.
    warps = 4 if height * width * k <= 8192 else 8
    each_warp = 256 if padded <= 8 else 128  # elements. Wider groups would spill with more.
    positions = max(1, min(each_warp * warps // padded, 64 * warps))
    along = min(positions, 8 if warps == 4 else 16)
    launch(
        kernel,
        programs,
        *strided,
        *outputs,
        (*weights, taps.stride(0), taps.stride(1), taps.stride(3)),
        *(scratch(x, programs * entries * k), entries),
        *(channels // k, height, width, eps, k, padded, positions // along, along, wide),
        num_warps=warps,
        num_stages=1,
        maxnreg=ALL_REGISTERS,
    )
