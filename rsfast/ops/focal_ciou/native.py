"""Launches csrc/cpu/focal_ciou.cpp or csrc/cuda/focal_ciou.cu, on contiguous (N, 4) boxes."""

from torch import Tensor

from rsfast.ops.kernels import shared_kernels


def focal_ciou(pred: Tensor, target: Tensor, gamma: float, hard: bool, loss: Tensor) -> None:
    kernels, place = shared_kernels(pred)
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
    kernels, place = shared_kernels(pred)
    kernels.focal_ciou_backward(
        d_loss if d_loss.stride(0) == 0 else d_loss.contiguous(),
        pred.contiguous(),
        target.contiguous(),
        (gamma, hard),
        d_pred,
        d_target if for_target else None,
        place,
    )
