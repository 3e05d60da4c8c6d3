"""Launches the passes of csrc/common/detection_loss.h, on the CPU or under CUDA."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rsfast.ops.box_loss.native import packed
from rsfast.ops.detection_loss import levels_of
from rsfast.ops.detection_loss.reference import GAINS
from rsfast.ops.kernels import shared_kernels
from rsfast.ops.targets import refuse_unsound

CELLS_PER_SUM = 64  # kCellsPerSum


def _detection(
    inputs: Sequence[Tensor], sizes: Sequence[int], lifts: bool, *options: Any
) -> tuple[Any, ...]:
    return *(t.contiguous() for t in inputs), levels_of(sizes), lifts, packed(*options)


def detection_loss(box_logits: Tensor, class_logits: Tensor, targets: Tensor, *rest: Any) -> None:
    running_mean, sizes, lifts, momentum, *options, losses, norms, owners, scores = rest
    cells, floats, integers = scores.numel(), scores.new_empty, owners.new_empty
    boxes, claims, best = floats(cells, 4), integers(cells, 2), integers(len(targets), 2)
    tally, background, sums = integers(3), floats(cells), floats(4, -(-cells // CELLS_PER_SUM))
    kernels, place = shared_kernels(targets)
    detection = _detection((box_logits, class_logits, targets), sizes, lifts, *options)
    scratch = (boxes, claims, best, tally, background, sums)
    kernels.detection_loss_forward(
        (detection, GAINS, running_mean, momentum, scratch, losses, norms, (owners, scores)), place
    )
    refuse_unsound(tally[0], targets, len(class_logits), class_logits.shape[2])


def detection_loss_backward(d_losses: Tensor, *rest: Any) -> None:
    inputs, saved, (sizes, lifts, _momentum, *options) = rest[:3], rest[4:7], rest[7:-2]
    norms, *assignment = (t.contiguous() for t in saved)
    kernels, place = shared_kernels(d_losses)
    detection = _detection(inputs, sizes, lifts, *options)
    kernels.detection_loss_backward(
        (d_losses.contiguous(), detection, GAINS, assignment, norms, *rest[-2:]), place
    )
