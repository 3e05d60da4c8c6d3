"""The Focal-CIoU box loss, with an analytic gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.backend import KERNEL_DTYPES, use_kernel
from rsfast.ops.checks import check_tensors
from rsfast.ops.focal_ciou import reference
from rsfast.ops.operator import Operator, Tensors, differentiable


def focal_ciou_loss(
    pred: Tensor, target: Tensor, gamma: float = 0.5, focus: str = "hard", reduction: str = "none"
) -> Tensor:
    """(1 - IoU)^gamma (1 - CIoU) for each pair of x1, y1, x2, y2 boxes. (..., 4) -> (...).

    `focus="easy"` weighs by IoU^gamma instead, and `gamma=0` is the plain CIoU loss. `reduction` is
    "none", "sum" or "mean"; the mean of no boxes is 0. The result is float32, or float64 for
    float64 boxes.
    """
    check_options(gamma, focus, reduction)
    shape = pred.shape
    if not shape or shape[-1] != 4:
        raise ValueError(f"Focal-CIoU expects (..., 4) boxes, not {tuple(shape)}.")
    check_tensors("Focal-CIoU", pred, (target,), (shape,))
    if pred.dtype not in KERNEL_DTYPES or target.dtype not in KERNEL_DTYPES:
        dtype = torch.promote_types(torch.promote_types(pred.dtype, target.dtype), torch.float32)
        pred, target = pred.to(dtype), target.to(dtype)
    if not use_kernel(pred, "cuda"):
        loss = reference.focal_ciou(pred, target, gamma, focus == "hard")
    elif len(shape) == 2:
        loss = _fused(pred, target, gamma, focus == "hard")
    else:
        loss = _fused(pred.reshape(-1, 4), target.reshape(-1, 4), gamma, focus == "hard")
        loss = loss.view(shape[:-1])
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" and loss.numel() > 0 else loss.sum()


def check_options(gamma: float, focus: str, reduction: str) -> None:
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, not {gamma}.")
    if focus not in ("hard", "easy"):
        raise ValueError(f'focus must be "hard" or "easy", not {focus!r}.')
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", not {reduction!r}.')


def _allocate(pred: Tensor, *_: Any) -> Tensors:
    return (pred.new_empty(pred.shape[0], dtype=torch.float32),)


def _allocate_gradients(
    d_loss: Tensor, pred: Tensor, target: Tensor, gamma: float, hard: bool, for_target: bool
) -> Tensors:
    count = pred.shape[0]
    return pred.new_empty(count, 4), target.new_empty(count if for_target else 0, 4)


def _gradients(needed: Sequence[bool], d_loss: Tensor, *arguments: Any) -> Sequence[Tensor]:
    both = _backward(d_loss, *arguments, needed[1])
    return both if needed[1] else both[:1]


_forward = Operator(
    __name__,
    "focal_ciou(Tensor pred, Tensor target, float gamma, bool hard) -> Tensor",
    _allocate,
    "cuda",
)
_backward = Operator(
    __name__,
    "focal_ciou_backward(Tensor d_loss, Tensor pred, Tensor target, float gamma, bool hard,"
    " bool for_target) -> (Tensor, Tensor)",
    _allocate_gradients,
    "cuda",
)
_fused = differentiable(_forward, _gradients, reference.focal_ciou)
