"""The folded steps by their formulas."""

import torch
from torch import Tensor

from rsfast.ops.folded.filters import Addends, Filter, Gate
from rsfast.ops.norm_act.activations import FUNCTIONS


def convolve(x: Tensor, filter: Filter, addends: Addends, dtype: torch.dtype) -> Tensor:
    before, gains, after = addends
    y = filter.convolve(x, filter.weight.to(filter.dtype), filter.bias.to(filter.dtype)).float()
    if before is not None:
        y = y + (before if gains is None else before * gains[:, :, None, None])
    y = FUNCTIONS[filter.activation](y, inplace=False)
    return (y if after is None else y + after).to(dtype)


def gate_gains(x: Tensor, gate: Gate) -> Tensor:
    normed = x * gate.scale[:, None, None] + gate.shift[:, None, None]
    pooled = normed.mean((2, 3)) + normed.amax((2, 3))
    return torch.addmm(gate.bias, pooled, gate.weight.T).sigmoid()
