"""Batch norm with the least Python, for maps too small to repay a kernel's launch."""

from typing import Any

import torch
from torch import Tensor


def normalise(norm: Any, x: Tensor) -> Tensor:
    """norm(x). Its own code takes the unusual cases, and raises the errors."""
    held, buffers, training = norm._parameters, norm._buffers, norm.training
    usual = len(held) == 2 and buffers.get("running_mean") is not None and x.dim() == 4
    if training:
        usual = usual and norm.track_running_stats and norm.momentum and x.numel() > x.size(1)
    if not usual:
        return norm.forward(x)
    if training:
        buffers["num_batches_tracked"].add_(1)
    tensors = (held["weight"], held["bias"], buffers["running_mean"], buffers["running_var"])
    cudnn = torch._C._get_cudnn_enabled()
    return torch.batch_norm(x, *tensors, training, norm.momentum or 0.0, norm.eps, cudnn)
