"""Launches csrc/cpu/focal_ciou.cpp or csrc/cuda/focal_ciou.cu, on contiguous (N, 4) boxes."""

from types import ModuleType

import torch
from torch import Tensor

from rsfast.ops.kernels import cpu_kernels, extension


def focal_ciou(pred: Tensor, target: Tensor, gamma: float, hard: bool, loss: Tensor) -> None:
    kernels, place = _kernels_for(pred)
    kernels.focal_ciou_forward(pred.contiguous(), target.contiguous(), (gamma, hard), loss, place)


def focal_ciou_backward(
    d_loss: Tensor,
    pred: Tensor,
    target: Tensor,
    gamma: float,
    hard: bool,
    for_target: bool,
    d_pred: Tensor,
    d_target: Tensor,
) -> None:
    kernels, place = _kernels_for(pred)
    kernels.focal_ciou_backward(
        d_loss if d_loss.stride(0) == 0 else d_loss.contiguous(),
        pred.contiguous(),
        target.contiguous(),
        (gamma, hard),
        d_pred,
        d_target if for_target else None,
        place,
    )


def _kernels_for(x: Tensor) -> tuple[ModuleType, int | tuple[int, int]]:
    """The kernels, and their last argument: a thread count, or a device and its current stream."""
    if x.is_cuda:
        return extension().cuda, (x.device.index, torch.cuda.current_stream(x.device).cuda_stream)
    return cpu_kernels(), torch.get_num_threads()
