"""Batch norm, an activation and a residual, one after another."""

from collections.abc import Callable

from torch import Tensor

from rsfast.ops.norm_act.activations import activate


def norm_act(
    x: Tensor,
    norm: Callable[[Tensor], Tensor],
    before: Tensor | None,
    after: Tensor | None,
    activation: str,
    slope: float,
) -> Tensor:
    y = activate(norm(x) if before is None else norm(x) + before, activation, slope)
    return y if after is None else after + y
