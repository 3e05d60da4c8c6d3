"""WIoU's running mean of 1 - IoU."""

import torch
from torch import Tensor

from rsfast.ops.checks import check_tensors


def starting_point(like: Tensor, running: Tensor | None, momentum: float) -> tuple[Tensor, float]:
    """The mean before this batch, and the batch's share in the next. Without one, that is all."""
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be between 0 and 1, not {momentum}.")
    dtype = torch.promote_types(like.dtype, torch.float32)
    if running is None:
        return like.new_ones((), dtype=dtype), 1.0
    check_tensors("WIoU's running mean", like, [running], [()])
    return running.to(dtype, copy=True), momentum


def moved(before: Tensor, momentum: float, misfits: Tensor) -> Tensor:
    return before.lerp(misfits.detach().mean(), momentum) if misfits.numel() else before


@torch.no_grad()
def remember(running: Tensor | None, mean: Tensor) -> None:
    """A step that overflows leaves it as it was."""
    if running is not None:
        running.copy_(mean.where(mean.isfinite(), running))
