"""SSD's loss with its prior matching, in its focal and its hard-negative form.

Besides the losses, the forward operator returns what they were divided by, and for each cell
(B, priors) its row of the targets or -1, the log of its softmax's denominator, and the slope of
its class loss in its cross-entropy.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.backend import KERNEL_DTYPES, use_kernel
from rsfast.ops.checks import check_tensors
from rsfast.ops.multibox_loss import reference
from rsfast.ops.operator import Operator, Tensors, differentiable
from rsfast.ops.targets import placed


def multibox_loss(
    offsets: Tensor,
    class_logits: Tensor,
    priors: Tensor,
    targets: Tensor,
    gamma: float = 2.0,
    negatives: int | None = None,
) -> Tensor:
    """The smooth L1 loss and the softmax focal loss over the matches' number, as a (2,) tensor.

    `offsets` are (B, P, 4) and `class_logits` (B, P, 1 + classes), with the background first.
    `priors` are (P, 4) x1, y1, x2, y2. `targets` is (T, 6): image index, class, x1, y1, x2, y2,
    where class -1 is padding. Each image keeps its hardest `negatives` background priors for each
    match, or all of them. SSD's own loss has `gamma=0, negatives=3`.
    """
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, not {gamma}.")
    if negatives is not None and not (isinstance(negatives, int) and 0 < negatives < 2**31):
        raise ValueError(f"negatives must be None or a whole number from 1 up, not {negatives}.")
    shape = class_logits.shape
    if len(shape) != 3 or shape[2] < 2:
        raise ValueError(f"The loss needs (B, priors, 1 + classes) logits, not {tuple(shape)}.")
    check_tensors("The loss", class_logits, [offsets, priors], [(*shape[:2], 4), (shape[1], 4)])
    if class_logits.dtype not in KERNEL_DTYPES:
        offsets = offsets.to(class_logits.dtype)
    targets = placed(targets, offsets, shape[2] - 1)
    arguments = (offsets, class_logits, priors.detach().to(targets.dtype), targets)
    if not use_kernel(offsets, "cuda"):
        return reference.multibox_loss(*arguments, gamma, negatives or 0)
    return _fused(*arguments, gamma, negatives or 0)[0]


def _allocate(offsets: Tensor, class_logits: Tensor, priors: Tensor, *_: Any) -> Tensors:
    cells, floats = class_logits.shape[:2], priors.new_empty
    return floats(2), floats(1), floats(cells, dtype=torch.int64), floats(cells), floats(cells)


def _allocate_gradients(d_losses: Tensor, offsets: Tensor, logits: Tensor, *_: Any) -> Tensors:
    return offsets.new_empty(offsets.shape), logits.new_empty(logits.shape)


def _gradients(needed: Sequence[bool], *arguments: Any) -> Tensors:
    return _backward(*arguments[:-2])


_INPUTS = "Tensor offsets, Tensor class_logits, Tensor priors, Tensor targets"
_forward = Operator(
    __name__,
    f"multibox_loss({_INPUTS}, float gamma, int negatives)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _allocate,
    "cuda",
)
_backward = Operator(
    __name__,
    f"multibox_loss_backward(Tensor d_losses, {_INPUTS}, Tensor divisor, Tensor owners,"
    " Tensor log_totals, Tensor weights) -> (Tensor, Tensor)",
    _allocate_gradients,
    "cuda",
)
_fused = differentiable(_forward, _gradients, reference.multibox_loss)
