"""Launches csrc/cpu/convolution.cpp, planar.cpp, winograd.cpp or depthwise.cpp."""

import torch
from torch import Tensor

from rsfast.ops.kernels import cpu_kernels
from rsfast.ops.layout import as_float32, memory_format, streamable_as


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, step: int, method: str, y: Tensor
) -> None:
    threads, (bias,) = torch.get_num_threads(), as_float32([bias])
    if method == "planar":
        cpu_kernels().planar_forward(_merged(x), weight.float(), bias, step, y, threads)
    elif method == "direct":
        x = streamable_as(x, torch.channels_last)
        cpu_kernels().convolution_forward(x, weight, bias, step, y, threads)
    else:
        getattr(cpu_kernels(), f"{method}_forward")(x, _dense(weight), bias, y, threads)


def convolution_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    step: int,
    method: str,
    for_x: bool,
    for_weight: bool,
    dx: Tensor,
    d_weight: Tensor,
) -> None:
    rest = (dx if for_x else None, d_weight if for_weight else None, torch.get_num_threads())
    if method == "planar":
        cpu_kernels().planar_backward(_merged(dy), _merged(x), weight.float(), step, *rest)
    elif method == "direct":
        dy, x = (streamable_as(t, torch.channels_last) for t in (dy, x))
        cpu_kernels().convolution_backward(dy, x, weight, step, *rest)
    else:
        getattr(cpu_kernels(), f"{method}_backward")(dy, x, _dense(weight), *rest)


def _merged(x: Tensor) -> Tensor:
    return streamable_as(x, memory_format(x))


def _dense(weight: Tensor) -> Tensor:
    """In either format the taps are evenly spaced, as the kernels need."""
    return weight.contiguous(memory_format=memory_format(weight))
