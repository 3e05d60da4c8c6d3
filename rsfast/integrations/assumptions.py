"""What a fused form takes for granted about its block. It is checked again at every call."""

from collections.abc import Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn

from rsfast.ops.checks import is_altered

ABSENT = object()


def outline(value: Any) -> Any:
    """What must stay the same about an attribute. A tensor is looked up at each call."""
    if isinstance(value, Tensor):
        return Tensor
    return value.__func__ if type(value) is MethodType else value


class Assumptions:
    """The layers are numbered in the order they are first used. The block itself is 0."""

    def __init__(self) -> None:
        self.places: list[tuple[int, str]] = []  # from layer 1 on: its parent, and its name there
        self.bypassed: dict[int, type] = {}  # the classes of layers that are not called
        self.settings: dict[tuple[int, str], Any] = {}
        self.members: dict[int, list[str]] = {}  # of containers
        self.training: bool | None = None  # each is None unless a forward asked
        self.device: str | None = None

    def layers_of(self, block: nn.Module, inputs: Sequence[Tensor]) -> list[Any] | None:
        """The block's layers by number, if it is still as it was, and suits these inputs."""
        if self.training is not None and block.training != self.training:
            return None
        if self.device is not None:
            for x in inputs:
                if not (x.is_cpu if self.device == "cpu" else x.is_cuda):
                    return None
        layers: list[Any] = [block]
        for parent, name in self.places:
            if (layer := layers[parent]._modules.get(name)) is None:
                return None
            layers.append(layer)
        for number, kind in self.bypassed.items():
            if layers[number].__class__ is not kind or is_altered(layers[number]):
                return None
        for (number, name), value in self.settings.items():
            found = getattr(layers[number], name, ABSENT)
            if found is not value and outline(found) != value:
                return None
        for number, names in self.members.items():
            if list(layers[number]._modules) != names:
                return None
        return layers
