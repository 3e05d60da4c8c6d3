"""Launches csrc/cpu/products.cpp."""

import torch
from torch import Tensor

from rsfast.ops.kernels import cpu_kernels


def multiply_into(a: Tensor, b: Tensor, keep: float, gain: float, out: Tensor) -> None:
    cpu_kernels().multiply_matrices(a, b, keep, gain, out, torch.get_num_threads())
