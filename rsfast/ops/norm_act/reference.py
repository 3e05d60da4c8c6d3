"""Batch norm, SiLU and a residual, one after another."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def norm_act(x: Tensor, norm: Callable[[Tensor], Tensor], residual: Tensor | None) -> Tensor:
    y = F.silu(norm(x), inplace=not torch.is_grad_enabled())
    return y if residual is None else residual + y
