"""What a folded model's steps take beside their maps."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_preparing = threading.RLock()


class Footprint(NamedTuple):
    """Of a convolution or a pooling. `above` and `left` are its padding."""

    height: int
    width: int
    stride: int = 1
    above: int = 0
    left: int = 0
    dilation: int = 1

    def result_size(self, height: int, width: int, *, ceil: bool = False) -> tuple[int, int]:
        """With `ceil`, a last window may reach past the padding, but must start in the map."""

        def along(side: int, taps: int, padding: int) -> int:
            room = side + 2 * padding - (taps - 1) * self.dilation - 1
            steps = min(room + self.stride - 1, side + padding - 1) if ceil else room
            return steps // self.stride + 1

        return along(height, self.height, self.above), along(width, self.width, self.left)


class Addends(NamedTuple):
    """y = activation(convolution + bias + gains x before) + after."""

    before: Any = None  # a map of y's size, or of half its height and width
    gains: Any = None  # float32 (B, C)
    after: Any = None  # a map like y


class Gate(NamedTuple):
    """PFEM's gains: sigmoid(bias + weight (mean + maximum of scale x + shift)). All float32."""

    scale: Tensor
    shift: Tensor
    weight: Tensor  # (C, C)
    bias: Tensor


@dataclass(frozen=True, eq=False)
class Filter:
    """A convolution with its norm folded in. Its weights must not change."""

    weight: Tensor  # float32, as F.conv2d takes it
    bias: Tensor
    footprint: Footprint
    groups: int
    activation: str
    dtype: torch.dtype  # of the products
    _forms: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def prepared(self, key: Hashable, make: Callable[["Filter"], Any]) -> Any:
        """The weights in a kernel's own form, which is made once."""
        if key not in self._forms:
            with _preparing:
                if key not in self._forms:
                    self._forms[key] = make(self)
        return self._forms[key]

    def split(self, inputs: int) -> tuple["Filter", "Filter"]:
        """The bare sums over the first inputs, and a filter of the rest that has to add those."""
        zeros, (first, rest) = torch.zeros_like(self.bias), self.weight.tensor_split([inputs], 1)
        return replace(self, weight=first, bias=zeros, activation="identity"), replace(
            self, weight=rest
        )

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """By PyTorch, with the weights in some other layout or dtype."""
        _, _, stride, *padding, dilation = self.footprint
        return F.conv2d(x.to(weight.dtype), weight, bias, stride, padding, dilation, self.groups)

    def by_library(self, x: Tensor) -> Tensor:
        """The sums alone, from oneDNN or cuDNN."""
        layout = torch.channels_last
        weight = self.prepared("library", lambda f: f.weight.to(f.dtype, memory_format=layout))
        with torch.autocast(x.device.type, enabled=False):
            return self.convolve(x.contiguous(memory_format=layout), weight)
