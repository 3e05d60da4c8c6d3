"""rsfast's layers in an Ultralytics model. Checkpoints name this module and its class."""

import math
from inspect import signature
from typing import Any

from torch import Tensor, nn

from rsfast.nn import EMA, ESHA, MHSA, PFEM

# Each keeps its input's channels.
LAYERS: dict[str, Any] = {layer.__name__: layer for layer in (EMA, MHSA, ESHA, PFEM)}


class PFEMBottleneck(nn.Module):
    """A PFEM before the two blocks of one of Ultralytics' bottlenecks, whose names it keeps."""

    def __init__(self, bottleneck: Any) -> None:
        super().__init__()
        self.pfem = PFEM(bottleneck.cv1.conv.in_channels)
        self.cv1, self.cv2, self.add = bottleneck.cv1, bottleneck.cv2, bottleneck.add

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(self.pfem(x)))
        return x + y if self.add else y


def build_layer(name: str, channels: int, options: dict[str, Any]) -> nn.Module:
    known = list(signature(LAYERS[name]).parameters)[1:]
    known = [option for option in known if option not in ("eps", "momentum")]  # Ultralytics' to set
    if unknown := [option for option in options if option not in known]:
        raise ValueError(f"It has no option {unknown[0]}. It takes: {', '.join(known) or 'none'}.")
    # The published 32 groups do not divide every scaled width.
    defaults = {"factor": math.gcd(channels, 32)} if "factor" in known else {}
    return LAYERS[name](channels, **defaults | options)
