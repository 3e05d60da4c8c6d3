"""YOLOv8's loss with its assignment: five launches forward and one backward.

Besides the losses, the forward operator returns two norms: what the losses were divided by, and
WIoU's mean. For each cell (B, anchors) it returns its row of the targets or -1, and the score that
this row's class should reach.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.backend import KERNEL_DTYPES, use_kernel
from rsfast.ops.box_loss.options import MOMENTUM, WISE, options_of
from rsfast.ops.box_loss.running_mean import remember, starting_point
from rsfast.ops.checks import check_tensors
from rsfast.ops.detection_loss import reference
from rsfast.ops.detection_loss.predictions import BOX_WIDTH, Level, Predictions
from rsfast.ops.operator import Operator, Tensors, differentiable
from rsfast.ops.targets import placed

LEVEL_COUNTS = range(2, 7)


def detection_loss(
    box_logits: Tensor,
    class_logits: Tensor,
    levels: Sequence[Sequence[int]],
    targets: Tensor,
    gamma: float | None = None,
    focus: str = "hard",
    *,
    box_loss: str = "ciou",
    running_mean: Tensor | None = None,
    momentum: float = MOMENTUM,
    lift_thin_boxes: bool = False,
) -> Tensor:
    """The weighted box loss, cross-entropy and distribution focal loss, as a float32 (3,) tensor.

    The logits are (B, anchors, 64) and (B, anchors, classes). `levels` gives each map's stride,
    height and width, in the anchors' order. `targets` is (T, 6): image index, class, x1, y1, x2, y2
    in pixels, where class -1 is padding. `box_loss` is a kind of ops.box_loss, and the other
    arguments are that op's too. With `lift_thin_boxes`, a thin box that is too long for a level's
    bins takes its anchors from coarser levels alone.
    """
    options = options_of(box_loss, gamma, focus)
    predictions = Predictions(box_logits, class_logits, [Level(*level) for level in levels])
    _check(predictions)
    if class_logits.dtype not in KERNEL_DTYPES:
        box_logits = box_logits.to(class_logits.dtype)
    targets, before = placed(targets, box_logits, class_logits.shape[2]), None
    if box_loss in WISE:
        before, momentum = starting_point(targets, running_mean, momentum)
    settings = (lift_thin_boxes, momentum, *options)
    if use_kernel(box_logits, "cuda"):
        sizes = [size for level in levels for size in level]
        losses, norms, *_ = _fused(box_logits, class_logits, targets, before, sizes, *settings)
    else:
        losses, norms = reference.detection_loss(predictions, targets, before, *settings)
    if box_loss in WISE:
        remember(running_mean, norms[1])
    return losses


def _check(predictions: Predictions) -> None:
    box_logits, class_logits, levels = predictions
    if len(levels) not in LEVEL_COUNTS or any(size < 1 for level in levels for size in level):
        raise ValueError(
            f"The loss takes {LEVEL_COUNTS[0]} to {LEVEL_COUNTS[-1]} levels, each of a positive "
            f"stride, height and width, not {levels}."
        )
    anchors = sum(level.height * level.width for level in levels)
    if class_logits.dim() != 3 or class_logits.shape[1] != anchors or class_logits.shape[2] == 0:
        raise ValueError(
            f"These levels need (B, {anchors}, classes) logits, not {tuple(class_logits.shape)}."
        )
    check_tensors("The loss", class_logits, [box_logits], [(*class_logits.shape[:2], BOX_WIDTH)])


def levels_of(sizes: Sequence[int]) -> list[Level]:
    return [Level(*sizes[i : i + 3]) for i in range(0, len(sizes), 3)]


def _allocate(box_logits: Tensor, class_logits: Tensor, targets: Tensor, *_: Any) -> Tensors:
    cells = class_logits.shape[:2]
    owners = targets.new_empty(cells, dtype=torch.int64)
    return targets.new_empty(3), targets.new_empty(2), owners, targets.new_empty(cells)


def _allocate_gradients(
    d_losses: Tensor, box_logits: Tensor, class_logits: Tensor, *_: Any
) -> Tensors:
    return box_logits.new_empty(box_logits.shape), class_logits.new_empty(class_logits.shape)


def _gradients(needed: Sequence[bool], *arguments: Any) -> Tensors:
    return _backward(*arguments)


def _unfused(box_logits: Tensor, class_logits: Tensor, *rest: Any) -> Tensor:
    targets, before, sizes, *options = rest
    predictions = Predictions(box_logits, class_logits, levels_of(sizes))
    return reference.detection_loss(predictions, targets, before, *options)[0]


_INPUTS = "Tensor box_logits, Tensor class_logits, Tensor targets, Tensor? running_mean"
_OPTIONS = "SymInt[] levels, bool lifts, float momentum, str formula, float gamma, bool hard"
_forward = Operator(
    __name__,
    f"detection_loss({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate,
    "cuda",
)
_backward = Operator(
    __name__,
    f"detection_loss_backward(Tensor d_losses, {_INPUTS}, Tensor norms, Tensor owners,"
    f" Tensor scores, {_OPTIONS}) -> (Tensor, Tensor)",
    _allocate_gradients,
    "cuda",
)
_fused = differentiable(_forward, _gradients, _unfused)
