"""The fused form of the EMA class that researchers paste into their projects."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rsfast import ops
from rsfast.integrations.fusion import Fusion
from rsfast.integrations.probe import computes_the_same
from rsfast.integrations.report import PassedOver
from rsfast.integrations.tracing import Trace
from rsfast.ops.checks import is_altered, is_plain_conv

# With their settings.
_HELPERS = {nn.Softmax: ["dim"], nn.Sigmoid: [], nn.AdaptiveAvgPool2d: ["output_size"]}
# Height, width and scale. Large values show a clamp, and small ones an added epsilon.
_PROBES = [(5, 7, 1.0), (9, 4, 100.0), (6, 6, 0.01)]


def resembles_ema(block: nn.Module) -> bool:
    """A group norm and convolutions, all of one width."""
    norms = [layer for layer in block.children() if isinstance(layer, nn.GroupNorm)]
    widths = [layer.in_channels for layer in block.children() if isinstance(layer, nn.Conv2d)]
    return len(norms) == 1 and widths.count(norms[0].num_channels) >= 2


def fuse_ema(trace: Trace) -> list[Fusion]:
    block, used = trace.layers[0], trace.layers[1:]
    if any(map(is_altered, used)):
        raise PassedOver("one of its layers has a hook, or a forward of its own")
    main: list[Any] = [layer for layer in used if type(layer) not in _HELPERS]
    norms = [m for m in main if type(m) is nn.GroupNorm and m.num_groups == m.num_channels]
    roles = [norms, *([m for m in main if is_plain_conv(m, size)] for size in (1, 3))]
    if len(main) != 3 or any(len(layers) != 1 for layers in roles) or len(trace.inputs) != 1:
        raise PassedOver("its layers are not those of the published EMA")
    numbers = [trace.layers.index(layers[0]) for layers in roles]
    width = norms[0].num_channels
    for number, layer in enumerate(used, start=1):
        trace.bypass(number)
        for setting in _HELPERS.get(type(layer), []):
            trace.assumptions.settings[number, setting] = getattr(layer, setting)

    def run(layers: Sequence[Any], x: Tensor) -> Tensor:
        # The published code gives NCHW whatever it gets, and its callers may count on that.
        return ops.ema(x.contiguous(), x.shape[1] // width, *(layers[n] for n in numbers))

    def fused(copy: nn.Module, x: Tensor) -> Tensor:
        layers = [copy]
        for parent, name in trace.assumptions.places:
            layers.append(getattr(layers[parent], name))
        return run(layers, x)

    groups = _groups(trace)
    for height, side, scale in _PROBES:
        shapes = [(2, groups * width, height, side)]
        if not computes_the_same(
            block, block.__class__.forward, fused, shapes, torch.float64, scale
        ):
            raise PassedOver("on a probe input, it differs from the published EMA")

    def takes(x: Tensor) -> bool:
        return x.dim() == 4 and x.shape[1] == groups * width

    return [Fusion("EMA", trace.assumptions, 1, run, takes)]


def _groups(trace: Trace) -> int:
    """The number that the forward multiplies the batch size by, whatever it is called."""
    for node in trace.graph.nodes:
        if node.target is operator.mul:
            for factor in node.args:
                if type(factor) is int and factor > 0:
                    return factor
    raise PassedOver("it does not fold its groups into the batch, as the published EMA does")
