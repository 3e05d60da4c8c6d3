"""A batch norm's running statistics, for the kernels that stand in for one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def fixed_statistics(norm: nn.BatchNorm2d, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The mean and variance that the norm would use for x, or None where it uses the batch's."""
    if not norm.training:
        mean, variance = norm.running_mean, norm.running_var
        if mean is not None and variance is not None:
            return mean, variance
    if x.numel() == x.shape[1]:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got {tuple(x.shape)}."
        )
    return None, None


def update_running_statistics(norms: Sequence[Any], moments: Tensor) -> None:
    """As if each norm had been called. `moments` is (3, norms, C): means, unbiased variances."""
    tracking = [i for i, norm in enumerate(norms) if norm.training and norm.track_running_stats]
    if not tracking:
        return
    rows = moments.flatten(0, 1).to(norms[tracking[0]].running_mean.dtype).unbind()
    torch._foreach_add_([norms[i].num_batches_tracked for i in tracking], 1)
    momenta = [norms[i].momentum for i in tracking]
    together = momenta[0] is not None and all(m == momenta[0] for m in momenta)
    for members in [tracking] if together else [[i] for i in tracking]:
        running = [t for i in members for t in (norms[i].running_mean, norms[i].running_var)]
        batch = [row for i in members for row in (rows[i], rows[len(norms) + i])]
        norm = norms[members[0]]
        if norm.momentum is not None:
            torch._foreach_lerp_(running, batch, norm.momentum)
        else:  # the mean over all batches, with no read on the host
            for old, new in zip(running, batch, strict=True):
                old.lerp_(new, norm.num_batches_tracked.reciprocal().to(old.dtype))
