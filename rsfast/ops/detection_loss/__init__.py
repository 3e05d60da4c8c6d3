"""YOLOv8's loss with its assignment: five launches forward and one backward.

Besides the losses, the forward operator returns what they were divided by, and for each cell
(B, anchors) its row of the targets or -1, and the score that this row's class should reach.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.backend import KERNEL_DTYPES, use_kernel
from rsfast.ops.checks import check_tensors
from rsfast.ops.detection_loss import reference
from rsfast.ops.detection_loss.predictions import BOX_WIDTH, Level, Predictions
from rsfast.ops.focal_ciou import check_options
from rsfast.ops.operator import Operator, Tensors, differentiable

LEVEL_COUNTS = range(2, 7)


def detection_loss(
    box_logits: Tensor,
    class_logits: Tensor,
    levels: Sequence[Sequence[int]],
    targets: Tensor,
    gamma: float = 0.0,
    focus: str = "hard",
) -> Tensor:
    """The weighted box loss, cross-entropy and distribution focal loss, as a float32 (3,) tensor.

    The logits are (B, anchors, 64) and (B, anchors, classes). `levels` gives each map's stride,
    height and width, in the anchors' order. `targets` is (T, 6): image index, class, x1, y1, x2, y2
    in pixels, where class -1 is padding. `gamma` and `focus` are those of focal_ciou_loss.
    """
    check_options(gamma, focus, "none")
    predictions = Predictions(box_logits, class_logits, [Level(*level) for level in levels])
    _check(predictions, targets)
    if targets.is_cpu and class_logits.is_cuda:  # here a bad row can still be named
        reference.unpack(targets, class_logits)
    targets = targets.detach().to(class_logits.device, predictions.dtype)
    if class_logits.dtype not in KERNEL_DTYPES:
        box_logits = box_logits.to(class_logits.dtype)
    if not use_kernel(box_logits, "cuda"):
        return reference.detection_loss(predictions, targets, gamma, focus == "hard")
    sizes = [size for level in levels for size in level]
    return _fused(box_logits, class_logits, targets, sizes, gamma, focus == "hard")[0]


def _check(predictions: Predictions, targets: Tensor) -> None:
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
    if targets.dim() != 2 or targets.shape[1] != 6:
        raise ValueError(
            "Targets must be (T, 6) rows of image index, class, x1, y1, x2, y2, "
            f"not {tuple(targets.shape)}."
        )


def levels_of(sizes: Sequence[int]) -> list[Level]:
    return [Level(*sizes[i : i + 3]) for i in range(0, len(sizes), 3)]


def _allocate(box_logits: Tensor, class_logits: Tensor, targets: Tensor, *_: Any) -> Tensors:
    cells = class_logits.shape[:2]
    owners = targets.new_empty(cells, dtype=torch.int64)
    return targets.new_empty(3), targets.new_empty(1), owners, targets.new_empty(cells)


def _allocate_gradients(
    d_losses: Tensor, box_logits: Tensor, class_logits: Tensor, *_: Any
) -> Tensors:
    return box_logits.new_empty(box_logits.shape), class_logits.new_empty(class_logits.shape)


def _gradients(needed: Sequence[bool], *arguments: Any) -> Tensors:
    return _backward(*arguments)


def _unfused(
    box_logits: Tensor, class_logits: Tensor, targets: Tensor, sizes: Sequence[int], *options: Any
) -> Tensor:
    predictions = Predictions(box_logits, class_logits, levels_of(sizes))
    return reference.detection_loss(predictions, targets, *options)


_INPUTS = "Tensor box_logits, Tensor class_logits, Tensor targets"
_OPTIONS = "SymInt[] levels, float gamma, bool hard"
_forward = Operator(
    __name__,
    f"detection_loss({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate,
    "cuda",
)
_backward = Operator(
    __name__,
    f"detection_loss_backward(Tensor d_losses, {_INPUTS}, Tensor divisor, Tensor owners,"
    f" Tensor scores, {_OPTIONS}) -> (Tensor, Tensor)",
    _allocate_gradients,
    "cuda",
)
_fused = differentiable(_forward, _gradients, _unfused)
