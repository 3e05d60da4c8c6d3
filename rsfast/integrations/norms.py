"""Which batch norms the kernel can stand in for."""

from functools import cache
from typing import Any

from torch import Tensor, nn

from rsfast.integrations.probe import computes_the_same
from rsfast.ops.checks import is_altered

NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


def obstacle(norm: Any) -> str | None:
    if is_altered(norm):
        return "it has a hook, or a forward of its own"
    if type(norm) is not nn.BatchNorm2d and not holds_activation(norm):
        return f"a {type(norm).__name__} is not a plain BatchNorm2d"
    if norm.weight is None or norm.bias is None:
        return "it has no weight and bias"
    return None


def holds_activation(layer: Any) -> bool:
    """Whether it is timm's BatchNormAct2d: a plain norm, then its layers `drop` and `act`."""
    kind: Any = type(layer)
    if (kind.forward.__module__, kind.__name__) != ("timm.layers.norm_act", "BatchNormAct2d"):
        return False
    return not is_altered(layer) and _splits(kind, layer.momentum, layer.track_running_stats)


@cache
def _splits(kind: Any, momentum: float | None, tracks: bool) -> bool:
    def in_parts(norm: Any, x: Tensor) -> Tensor:
        return norm.act(norm.drop(without_activation(norm)(x)))

    layer = kind(4, momentum=momentum, track_running_stats=tracks, drop_layer=nn.Dropout)
    return computes_the_same(layer, kind.forward, in_parts, [(2, 4, 3, 5)])


def without_activation(norm: nn.BatchNorm2d) -> nn.BatchNorm2d:
    """A plain norm that shares all of this one's state."""
    plain = object.__new__(nn.BatchNorm2d)
    object.__setattr__(plain, "__dict__", vars(norm))
    return plain
