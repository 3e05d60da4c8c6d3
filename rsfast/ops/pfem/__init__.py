"""The PFEM gate: pooled statistics, the sigmoid gate, three batch norms, the sum and SiLU.

The operators take eight parameters (each norm's weight and bias, then the gate's) and each norm's
running mean and variance, or None where it uses the batch's. Besides y, the forward one returns:

    moments (3, 3, C)  mean, unbiased variance and 1 / deviation, for each norm
    pooled  (3, B, C)  mean + maximum of x's norm, before and after its weight and bias; the gate
    peaks   (B, C)     where that maximum is
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.ops.backend import use_kernel
from rsfast.ops.checks import autocast_dtype, check_map, check_tensors, is_plain, is_plain_conv
from rsfast.ops.convolution import convolution
from rsfast.ops.kernels import runs_triton
from rsfast.ops.layout import empty_map, memory_format
from rsfast.ops.operator import Operator, Tensors, differentiable, split_gradients
from rsfast.ops.pfem import reference
from rsfast.ops.running_statistics import fixed_statistics, update_running_statistics

PARAMETERS = 8


def pfem_branches(x: Tensor, conv1x1: nn.Conv2d, conv3x3: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """conv1x1(x) and conv3x3(x), all (B, C, H, W)."""
    return convolution(x, conv1x1), convolution(x, conv3x3)


def pfem_gate(
    x: Tensor, first: Tensor, second: Tensor, norms: Sequence[nn.BatchNorm2d], gate: nn.Conv2d
) -> Tensor:
    """silu(norms[1](first) + norms[2](second) + s x), all (B, C, H, W), in x's memory format.

    s is sigmoid(gate(mean + maximum of norms[0](x))). Running statistics are updated as if the
    norms had been called.
    """
    maps = (x, first, second)
    check_tensors("PFEM", x, maps[1:], [x.shape, x.shape])
    plain = is_plain_conv(gate, 1) and all(is_plain(n, nn.BatchNorm2d) for n in norms)
    if plain:
        parameters: list[Any] = [p for layer in (*norms, gate) for p in (layer.weight, layer.bias)]
        plain = all(p is not None for p in parameters)
    if plain:
        c = gate.in_channels
        running = [t for norm in norms for t in (norm.running_mean, norm.running_var)]
        check_map("PFEM", x, c)
        check_tensors("PFEM", x, parameters + running, [(c,)] * 6 + [(c, c, 1, 1)] + [(c,)] * 7)
        batches = [norm.num_batches_tracked for norm in norms]
        check_tensors("PFEM", x, batches, [()] * 3)
        fixed = [t for norm in norms for t in fixed_statistics(norm, x)]
        maps = _in_kernel_dtypes(x, first, second)
    if not use_kernel(maps[0], "triton", plain):
        y = reference.pfem_gate((x, first, second), norms, gate)
        return y.contiguous(memory_format=memory_format(x))
    y, moments, _, _ = _fused(*maps, *parameters, *fixed, [norm.eps for norm in norms])
    if _tracks_in_one_launch(x, norms):
        with torch.no_grad():
            _track(moments, running, batches, norms[0].momentum)
    else:
        update_running_statistics(norms, moments)
    return y


def _tracks_in_one_launch(x: Tensor, norms: Sequence[nn.BatchNorm2d]) -> bool:
    momentum = norms[0].momentum
    return (
        not torch.compiler.is_compiling()
        and (runs_triton(x) or x.is_meta)
        and momentum is not None
        and all(n.training and n.track_running_stats and n.momentum == momentum for n in norms)
    )


def _in_kernel_dtypes(x: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x in the result's dtype. The branches may stay narrower, as autocast leaves them."""
    dtype = torch.promote_types(x.dtype, autocast_dtype(x) or x.dtype)
    if first.dtype is second.dtype is x.dtype is dtype:
        return x, first, second
    dtype = torch.promote_types(dtype, torch.promote_types(first.dtype, second.dtype))
    if first.dtype is not second.dtype or not first.is_floating_point():
        first, second = first.to(dtype), second.to(dtype)
    return x.to(dtype), first, second


def _allocate(x: Tensor, *_: Any) -> Tensors:
    batch, channels = x.shape[:2]
    return (
        empty_map(x),
        x.new_empty(3, 3, channels, dtype=torch.float32),
        x.new_empty(3, batch, channels, dtype=torch.float32),
        x.new_empty(batch, channels, dtype=torch.int64),
    )


def _allocate_gradients(dy: Tensor, maps: list[Tensor], *_: Any) -> Tensors:
    x, channels = maps[0], dy.shape[1]
    d_parameters = x.new_empty(channels * (channels + 7), dtype=torch.float32)
    return *(empty_map(x, m.dtype) for m in maps), d_parameters


def _gradients(needed: Sequence[bool], dy: Tensor, *rest: Any) -> list[Tensor]:
    maps, parameters, saved = rest[:3], rest[3:-4], rest[-4:-1]
    *d_maps, d_parameters = _backward(dy, maps, parameters, saved)
    return [*d_maps, *split_gradients(d_parameters, parameters[:PARAMETERS])]


def _unfused(x: Tensor, first: Tensor, second: Tensor, *rest: Any) -> Tensor:
    *tensors, eps = rest
    pairs = list(zip(tensors[::2], tensors[1::2], strict=True))
    norms = [
        partial(
            F.batch_norm,
            running_mean=mean,
            running_var=variance,
            weight=weight,
            bias=bias,
            training=mean is None,
            eps=epsilon,
        )
        for (weight, bias), (mean, variance), epsilon in zip(pairs[:3], pairs[4:], eps, strict=True)
    ]
    gate = partial(F.conv2d, weight=pairs[3][0], bias=pairs[3][1])
    return reference.pfem_gate((x, first, second), norms, gate)


_forward = Operator(
    __name__,
    "pfem_gate(Tensor x, Tensor first, Tensor second, Tensor weight0, Tensor bias0, Tensor weight1,"
    " Tensor bias1, Tensor weight2, Tensor bias2, Tensor gate_weight, Tensor gate_bias,"
    " Tensor? mean0, Tensor? variance0, Tensor? mean1, Tensor? variance1, Tensor? mean2,"
    " Tensor? variance2, float[] eps) -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate,
)
_backward = Operator(
    __name__,
    "pfem_gate_backward(Tensor dy, Tensor[] maps, Tensor?[] parameters, Tensor[] saved)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _allocate_gradients,
)
_track = Operator(
    __name__,
    "pfem_track(Tensor moments, Tensor(a!)[] running, Tensor(b!)[] batches, float momentum) -> ()",
    lambda *_: (),
)
_fused = differentiable(_forward, _gradients, _unfused)
