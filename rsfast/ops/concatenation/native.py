"""Launches csrc/cpu/sum_maps.cpp."""

import torch
from torch import Tensor

from rsfast.ops.kernels import cpu_kernels


def sum_into(total: Tensor, maps: list[Tensor]) -> None:
    cpu_kernels().sum_maps(maps, total, torch.get_num_threads())
