"""Launches the passes of csrc/common/multibox_loss.h, on the CPU or under CUDA."""

from typing import Any

from torch import Tensor

from rsfast.ops.kernels import shared_kernels
from rsfast.ops.targets import refuse_unsound

PRIORS_PER_HULL, PRIORS_PER_SUM = 64, 128  # kPriorsPerHull and kPriorsPerSum
COUNTS = 1 + 8 * 16  # the words of struct Counts


def _multibox(offsets: Tensor, logits: Tensor, priors: Tensor, targets: Tensor) -> list[Tensor]:
    return [t.contiguous() for t in (offsets, logits, priors.T, targets)]


def multibox_loss(*arguments: Any) -> None:
    _, logits, _, targets, gamma, negatives, losses, divisor, *matches = arguments
    (batch, priors, width), floats = logits.shape, losses.new_empty
    sizes = [batch * priors, batch * COUNTS, 1]
    claims, counts, unsound = matches[0].new_zeros(sum(sizes)).split_with_sizes(sizes)
    hulls, sums = floats(4, -(-priors // PRIORS_PER_HULL)), -(-priors // PRIORS_PER_SUM)
    scratch = (hulls, claims, counts, unsound, floats(batch, priors), floats(2, batch * sums))
    kernels, place = shared_kernels(targets)
    kernels.multibox_loss_forward(
        (_multibox(*arguments[:4]), gamma, negatives, scratch, losses, divisor, matches), place
    )
    refuse_unsound(unsound, targets, batch, width - 1)


def multibox_loss_backward(d_losses: Tensor, *rest: Any) -> None:
    divisor, *matches = (t.contiguous() for t in rest[4:-2])
    kernels, place = shared_kernels(d_losses)
    kernels.multibox_loss_backward(
        (d_losses.contiguous(), _multibox(*rest[:4]), divisor, matches, *rest[-2:]), place
    )
