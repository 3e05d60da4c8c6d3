"""Launches csrc/cpu/ema.cpp, which reads any strides."""

from typing import Any

import torch
from torch import Tensor

from rsfast.ops.kernels import cpu_kernels
from rsfast.ops.layout import as_float32


def ema(x: Tensor, *rest: Any) -> None:
    *parameters, eps, y = rest
    cpu_kernels().ema_forward(x, as_float32(parameters), eps, y, torch.get_num_threads())


def ema_backward(
    dy: Tensor, x: Tensor, parameters: list[Tensor], eps: float, dx: Tensor, d_parameters: Tensor
) -> None:
    cpu_kernels().ema_backward(
        dy, x, as_float32(parameters), eps, dx, d_parameters, torch.get_num_threads()
    )
