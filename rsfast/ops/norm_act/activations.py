"""The activations that the kernels apply after a batch norm."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "identity": lambda t, inplace: t,
}
SILU, HARDSWISH, RAMP = range(3)  # as in csrc/cpu/kernels.h


def activate(t: Tensor, activation: str, slope: float) -> Tensor:
    """In plain PyTorch. It may overwrite t."""
    options = {"negative_slope": slope} if activation == "leaky_relu" else {}
    return FUNCTIONS[activation](t, inplace=not torch.is_grad_enabled(), **options)


class Shape(NamedTuple):
    """An activation as the kernels take it. A ramp is clamped, then has `slope` below zero."""

    family: int
    slope: float = 1.0
    floor: float = math.nan  # which no value passes
    ceiling: float = math.nan


_SHAPES = {
    "silu": Shape(SILU),
    "relu": Shape(RAMP, floor=0.0),
    "relu6": Shape(RAMP, floor=0.0, ceiling=6.0),
    "hardswish": Shape(HARDSWISH),
    "identity": Shape(RAMP),
}


def shape_of(activation: str, slope: float) -> Shape:
    return Shape(RAMP, slope) if activation == "leaky_relu" else _SHAPES[activation]
