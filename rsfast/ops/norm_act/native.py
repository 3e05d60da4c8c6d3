"""Launches csrc/cpu/norm_act.cpp."""

from typing import Any

import torch
from torch import Tensor

from rsfast.ops.kernels import cpu_kernels
from rsfast.ops.layout import as_float32, streamable
from rsfast.ops.norm_act.activations import shape_of


def norm_act(*arguments: Any) -> None:
    norm_act_into(*arguments[:-2], None, None, None, 0.0, *arguments[-2:])


def norm_act_into(x: Tensor, *rest: Any) -> None:
    weight, bias, before, after, mean, variance, eps, activation, slope, *running, y, moments = rest
    cpu_kernels().norm_act_forward(
        streamable(x, y),
        as_float32([weight, bias, mean, variance]),
        None if before is None else streamable(before, y),
        None if after is None else streamable(after, y),
        eps,
        shape_of(activation, slope),
        running,
        y,
        moments,
        torch.get_num_threads(),
    )


def norm_act_backward(dy: Tensor, x: Tensor, *rest: Any) -> None:
    weight, bias, before, moments, fixed, activation, slope, dx, d_parameters, d_before = rest
    cpu_kernels().norm_act_backward(
        streamable(dy, dx),
        streamable(x, dx),
        as_float32([weight, bias, None, None]),
        None if before is None else streamable(before, dx),
        moments.contiguous(),
        fixed,
        shape_of(activation, slope),
        dx,
        None if before is None else d_before,
        d_parameters,
        torch.get_num_threads(),
    )
