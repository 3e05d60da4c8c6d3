"""Layers with their norms folded in. Each takes a tensor, or a `Map` that is being traced."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.inference.folding.trace import Map, Upsampled, whole
from rsfast.nn import EMA, MHSA, PFEM
from rsfast.ops import attention
from rsfast.ops.concatenation import runs_eagerly
from rsfast.ops.folded import Addends, Filter, Footprint, Gate, launchers, reference
from rsfast.ops.layout import as_float32, streamable_as


def affine_of(norm: Any) -> tuple[Tensor, Tensor]:
    """A batch norm's scale and shift, in float64."""
    scale = norm.weight.double() * (norm.running_var.double() + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def folded_weights(conv: nn.Conv2d, norm: nn.Module | None = None) -> tuple[Tensor, Tensor]:
    weight = conv.weight.double()
    bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias.double()
    if norm is None:
        return weight, bias
    scale, shift = affine_of(norm)
    return weight * scale[:, None, None, None], bias * scale + shift


class FoldedConv(nn.Module):
    """A convolution, its bias and its activation. It is called as ConvBNAct is."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        weights: tuple[Tensor, Tensor],
        footprint: Footprint,
        dtype: torch.dtype,
        activation: str = "identity",
        groups: int = 1,
    ) -> None:
        super().__init__()
        for name, tensor in zip(("weight", "bias"), weights, strict=True):
            self.register_buffer(name, tensor.float())
        self.footprint, self.activation, self.groups = footprint, activation, groups
        self.in_channels, self.dtype, self.result_dtype = (
            self.weight.shape[1] * groups,
            dtype,
            dtype,
        )

    @cached_property
    def filter(self) -> Filter:
        weights = self.weight.float(), self.bias.float()
        return Filter(*weights, self.footprint, self.groups, self.activation, self.dtype)

    def forget(self) -> None:
        self.__dict__.pop("filter", None)

    def forward(self, x: Any, residual: Any = None, *, residual_first: bool = False) -> Any:
        return self.with_addends(
            x, Addends(residual) if residual_first else Addends(after=residual)
        )

    def with_addends(self, x: Any, addends: Addends, wanted: Tensor | None = None) -> Any:
        filter, dtype = self.filter, self.result_dtype
        is_pointwise = filter.footprint == Footprint(1, 1) and self.groups == 1
        if isinstance(x, Upsampled) and is_pointwise and addends.before is None:
            # The upsampled channels' share is computed at a quarter of the pixels.
            count = x.small.shape[1]
            coarse, filter = filter.prepared(("split", count), lambda f: f.split(count))
            x, addends = x.large, addends._replace(before=x.small.convolved(coarse, dtype))
        if not isinstance(x, Tensor):
            return whole(x).convolved(filter, dtype, addends, wanted)
        if not runs_eagerly(x):
            return reference.convolve(x, filter, addends, dtype)
        before, gains, after = addends
        x, before, after = (
            t if t is None else streamable_as(t.to(kind or t.dtype), torch.channels_last)
            for t, kind in ((x, None), (before, None), (after, dtype))
        )
        size = filter.footprint.result_size(*x.shape[2:])
        y = x.new_empty(len(x), *size, len(self.weight), dtype=dtype).permute(0, 3, 1, 2)
        launchers(x).convolve(x, filter, Addends(before, gains, after), None, y)
        return y

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {len(self.weight)}, {self.footprint}, {self.activation}"


class FoldedPfem(nn.Module):
    """Both branches and their norms are one 3x3 convolution, which adds the gated input."""

    def __init__(self, pfem: PFEM, dtype: torch.dtype) -> None:
        super().__init__()
        narrow, first_bias = folded_weights(pfem.conv1x1, pfem.bn1x1)
        wide, second_bias = folded_weights(pfem.conv3x3, pfem.bn3x3)
        weights = wide + F.pad(narrow, (1, 1, 1, 1)), first_bias + second_bias
        self.conv = FoldedConv(weights, Footprint(3, 3, 1, 1, 1), dtype, "silu")
        weight, bias = folded_weights(pfem.gate)
        parts = as_float32([*affine_of(pfem.bn_gate), weight.flatten(1), bias])
        for name, tensor in zip(Gate._fields, parts, strict=True):
            self.register_buffer(name, tensor)

    def forward(self, x: Any) -> Any:
        gate = Gate(*(self.get_buffer(name).float() for name in Gate._fields))
        if isinstance(x, Tensor):
            gains = reference.gate_gains(x, gate)
        else:
            gains = gate.bias.new_empty(x.shape[:2])
            x.trace.add(x.trace.launchers.gate_gains, x, gate, gains)
        return self.conv.with_addends(x, Addends(x, gains))


class FoldedMhsa(nn.Module):
    """Its projections are 1x1 convolutions."""

    def __init__(self, mhsa: MHSA, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads = mhsa.heads
        self.qkv, self.proj = (
            FoldedConv((layer.weight[:, :, None, None], layer.bias), Footprint(1, 1), dtype)
            for layer in (mhsa.qkv, mhsa.proj)
        )

    def forward(self, x: Any) -> Any:
        qkv = self.qkv(x)
        if isinstance(x, Tensor):
            y = attention(_tokens(qkv), self.heads).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
            return self.proj(y)
        (batch, channels, height, width), trace = x.shape, x.trace
        row_stats = self.qkv.filter.bias.new_empty(batch, self.heads, 2, height * width)
        options = self.heads, channels, (channels // self.heads) ** -0.5, False

        def attend(qkv: Tensor, y: Tensor) -> None:
            trace.launchers.attention(_tokens(qkv), *options, _tokens(y), None, row_stats)

        return self.proj(trace.produce(attend, qkv, like=x))


def _tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


class Unfolded(nn.Module):
    """A layer that is called as it is, under autocast. A trace takes it for one step."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.dtype = layer, dtype

    def forward(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            with torch.autocast(x.device.type, self.dtype, self.dtype is not torch.float32, False):
                return self.layer(x)
        return self.traced(x)

    def traced(self, x: Map) -> Map:
        layer = self.layer
        if isinstance(layer, EMA):
            layers = (layer.gn, layer.conv1x1, layer.conv3x3)
            parameters = as_float32(p for each in layers for p in (each.weight, each.bias))
            return x.trace.produce(x.trace.launchers.ema, x, *parameters, layer.gn.eps, like=x)
        size = x.shape[2:]
        if isinstance(layer, nn.ZeroPad2d):
            size = (size[0] + sum(layer.padding[2:]), size[1] + sum(layer.padding[:2]))
        return x.trace.produce_by_torch(self, x, like=x, size=size)
