"""The IoU losses of pairs of boxes, with analytic gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.backend import KERNEL_DTYPES, use_kernel
from rsfast.ops.box_loss import reference
from rsfast.ops.box_loss.options import MOMENTUM, WISE, check_reduction, options_of
from rsfast.ops.box_loss.running_mean import moved, remember, starting_point
from rsfast.ops.checks import check_tensors
from rsfast.ops.operator import Operator, Tensors, differentiable


def box_loss(
    pred: Tensor,
    target: Tensor,
    kind: str = "ciou",
    gamma: float | None = None,
    focus: str = "hard",
    reduction: str = "none",
    *,
    running_mean: Tensor | None = None,
    momentum: float = MOMENTUM,
) -> Tensor:
    """The loss of each pair of x1, y1, x2, y2 boxes. (..., 4) -> (...).

    `kind` is iou, giou, diou, ciou, siou, wiou-v2, wiou-v3 or focal-ciou. The loss is weighed by
    (1 - IoU)^gamma, or by IoU^gamma if `focus` is "easy". `gamma` defaults to 0.5 for focal-ciou
    and wiou-v2, and to 0 for the rest. `reduction` is "none", "sum" or "mean"; the mean of no boxes
    is 0. The result is float32, or float64 for float64 boxes.

    WIoU weighs a pair against the mean of 1 - IoU. That is this call's, or else the scalar
    `running_mean`, after it has been moved towards this call's by `momentum`.
    """
    options = options_of(kind, gamma, focus)
    check_reduction(reduction)
    shape = pred.shape
    if not shape or shape[-1] != 4:
        raise ValueError(f"A box loss expects (..., 4) boxes, not {tuple(shape)}.")
    check_tensors("A box loss", pred, (target,), (shape,))
    if pred.dtype not in KERNEL_DTYPES or target.dtype not in KERNEL_DTYPES:
        dtype = torch.promote_types(torch.promote_types(pred.dtype, target.dtype), torch.float32)
        pred, target = pred.to(dtype), target.to(dtype)
    mean = None
    if kind in WISE:
        misfits = box_loss(pred.detach(), target.detach(), "iou")
        mean = moved(*starting_point(misfits, running_mean, momentum), misfits)
        remember(running_mean, mean)
    if not use_kernel(pred, "cuda"):
        loss = reference.box_loss(pred, target, mean, *options)
    elif len(shape) == 2:
        loss = _fused(pred, target, mean, *options)
    else:
        loss = _fused(pred.reshape(-1, 4), target.reshape(-1, 4), mean, *options).view(shape[:-1])
    if reduction == "none":
        return loss
    return loss.mean() if reduction == "mean" and loss.numel() > 0 else loss.sum()


def focal_ciou_loss(
    pred: Tensor, target: Tensor, gamma: float = 0.5, focus: str = "hard", reduction: str = "none"
) -> Tensor:
    """(1 - IoU)^gamma (1 - CIoU), which is `box_loss` of the kind "focal-ciou"."""
    return box_loss(pred, target, "focal-ciou", gamma, focus, reduction)


def _allocate(pred: Tensor, *_: Any) -> Tensors:
    return (pred.new_empty(pred.shape[0], dtype=torch.float32),)


def _allocate_gradients(d_loss: Tensor, pred: Tensor, target: Tensor, *rest: Any) -> Tensors:
    count, for_target = pred.shape[0], rest[-1]
    return pred.new_empty(count, 4), target.new_empty(count if for_target else 0, 4)


def _gradients(needed: Sequence[bool], d_loss: Tensor, *arguments: Any) -> Sequence[Tensor]:
    both = _backward(d_loss, *arguments, needed[1])
    return both if needed[1] else both[:1]


_ARGUMENTS = "Tensor pred, Tensor target, Tensor? mean, str formula, float gamma, bool hard"
_forward = Operator(__name__, f"box_loss({_ARGUMENTS}) -> Tensor", _allocate, "cuda")
_backward = Operator(
    __name__,
    f"box_loss_backward(Tensor d_loss, {_ARGUMENTS}, bool for_target) -> (Tensor, Tensor)",
    _allocate_gradients,
    "cuda",
)
_fused = differentiable(_forward, _gradients, reference.box_loss)
