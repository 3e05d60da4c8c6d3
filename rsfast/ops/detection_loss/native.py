"""Launches the passes of csrc/common/detection_loss.h, on the CPU or under CUDA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.detection_loss import levels_of
from rsfast.ops.detection_loss.reference import GAINS, unpack
from rsfast.ops.kernels import shared_kernels

CELLS_PER_SUM = 64  # kCellsPerSum


def _detection(inputs: Sequence[Tensor], sizes: Sequence[int], *focus: Any) -> tuple[Any, ...]:
    return *(t.contiguous() for t in inputs), levels_of(sizes), focus


def detection_loss(box_logits: Tensor, class_logits: Tensor, targets: Tensor, *rest: Any) -> None:
    *options, losses, divisor, owners, scores = rest
    cells, floats, integers = scores.numel(), scores.new_empty, owners.new_empty
    boxes, claims, best = floats(cells, 4), integers(cells, 2), integers(len(targets), 2)
    sound, background, sums = integers(1), floats(cells), floats(4, -(-cells // CELLS_PER_SUM))
    kernels, place = shared_kernels(targets)
    detection = _detection((box_logits, class_logits, targets), *options)
    scratch = (boxes, claims, best, sound, background, sums)
    kernels.detection_loss_forward(
        (detection, GAINS, scratch, losses, divisor, (owners, scores)), place
    )
    if targets.is_cuda:
        torch._assert_async(sound, "A target has a bad image index, class or box.")
    elif not sound:
        unpack(targets, class_logits)  # which names the row


def detection_loss_backward(d_losses: Tensor, *rest: Any) -> None:
    inputs, saved, options, gradients = rest[:3], rest[3:6], rest[6:-2], rest[-2:]
    divisor, *assignment = (t.contiguous() for t in saved)
    kernels, place = shared_kernels(d_losses)
    detection = _detection(inputs, *options)
    kernels.detection_loss_backward(
        (d_losses.contiguous(), detection, GAINS, assignment, divisor, *gradients), place
    )
