"""EMA as Ouyang et al. define it."""

from collections.abc import Callable

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


def ema(x: Tensor, groups: int, norm: Layer, conv1x1: Layer, conv3x3: Layer) -> Tensor:
    batch, channels, height, width = x.shape
    g = x.reshape(batch * groups, channels // groups, height, width)
    strips = torch.cat([g.mean(3, keepdim=True), g.mean(2, keepdim=True).transpose(2, 3)], dim=2)
    rows, columns = conv1x1(strips).sigmoid().split([height, width], dim=2)
    a = norm(g * rows * columns.transpose(2, 3))
    b = conv3x3(g)
    z = _weigh(b, by=a) + _weigh(a, by=b)
    return (g * z.reshape(batch * groups, 1, height, width).sigmoid()).reshape(x.shape)


def _weigh(maps: Tensor, by: Tensor) -> Tensor:
    """Sum over channels, with weights softmax(mean of `by`). (N, k, H, W) -> (N, 1, H W)."""
    return by.mean((2, 3)).softmax(1).unsqueeze(1) @ maps.flatten(2)
