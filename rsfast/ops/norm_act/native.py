"""Launches csrc/cpu/norm_act.cpp."""

from typing import Any

import torch
from torch import Tensor

from rsfast.ops.kernels import cpu_kernels
from rsfast.ops.layout import as_float32, streamable


def norm_act(*arguments: Any) -> None:
    norm_act_into(*arguments[:-2], None, None, None, 0.0, *arguments[-2:])


def norm_act_into(x: Tensor, *rest: Any) -> None:
    weight, bias, residual, mean, variance, eps, *running, y, moments = rest
    cpu_kernels().norm_act_forward(
        streamable(x, y),
        as_float32([weight, bias, mean, variance]),
        None if residual is None else streamable(residual, y),
        eps,
        running,
        y,
        moments,
        torch.get_num_threads(),
    )


def norm_act_backward(dy: Tensor, x: Tensor, *rest: Any) -> None:
    weight, bias, moments, fixed, dx, d_parameters = rest
    cpu_kernels().norm_act_backward(
        streamable(dy, dx),
        streamable(x, dx),
        as_float32([weight, bias, None, None]),
        moments.contiguous(),
        fixed,
        dx,
        d_parameters,
        torch.get_num_threads(),
    )
