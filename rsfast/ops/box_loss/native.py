"""Launches csrc/cpu/box_loss.cpp or csrc/cuda/box_loss.cu, on contiguous (N, 4) boxes."""

from typing import Any

from torch import Tensor

from rsfast.ops.box_loss.options import FORMULAS
from rsfast.ops.kernels import shared_kernels


def packed(formula: str, gamma: float, hard: bool) -> tuple[int, float, bool]:
    return FORMULAS.index(formula), gamma, hard


def _pairs(pred: Tensor, target: Tensor, mean: Tensor | None, *options: Any) -> tuple[Any, ...]:
    return pred.contiguous(), target.contiguous(), mean, packed(*options)


def box_loss(*arguments: Any) -> None:
    kernels, place = shared_kernels(arguments[0])
    kernels.box_loss_forward(_pairs(*arguments[:-1]), arguments[-1], place)


def box_loss_backward(d_loss: Tensor, *rest: Any) -> None:
    *inputs, for_target, d_pred, d_target = rest
    kernels, place = shared_kernels(d_loss)
    kernels.box_loss_backward(
        d_loss if d_loss.stride(0) == 0 else d_loss.contiguous(),
        _pairs(*inputs),
        d_pred,
        d_target if for_target else None,
        place,
    )
