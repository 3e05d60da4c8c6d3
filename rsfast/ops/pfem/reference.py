"""The PFEM gate by its formula."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


def pfem_gate(maps: Sequence[Tensor], norms: Sequence[Layer], gate: Layer) -> Tensor:
    x, first, second = maps
    n = norms[0](x)
    # max(dim), as adaptive_max_pool2d, sends a tie's gradient to the first position.
    pooled = n.mean((2, 3)) + n.flatten(2).max(2).values
    return F.silu(norms[1](first) + norms[2](second) + gate(pooled[:, :, None, None]).sigmoid() * x)
