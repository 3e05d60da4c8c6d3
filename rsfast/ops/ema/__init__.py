"""EMA grouping attention. The kernels keep nothing for the backward pass but their inputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.ops.backend import use_kernel
from rsfast.ops.checks import autocast_dtype, check_map, check_tensors, is_plain, is_plain_conv
from rsfast.ops.ema import reference
from rsfast.ops.layout import empty_map, memory_format
from rsfast.ops.operator import Operator, Tensors, differentiable, split_gradients


def ema(
    x: Tensor, groups: int, norm: nn.GroupNorm, conv1x1: nn.Conv2d, conv3x3: nn.Conv2d
) -> Tensor:
    """Attend within each of `groups` groups of k channels. (B, C, H, W) -> (B, C, H, W).

    The layers are k wide, and every group shares them. The result keeps x's memory format.
    """
    plain = (
        is_plain(norm, nn.GroupNorm)
        and norm.num_groups == norm.num_channels
        and norm.bias is not None
        and is_plain_conv(conv1x1, 1)
        and is_plain_conv(conv3x3, 3)
    )
    if plain:
        k = norm.num_channels
        parameters = (
            *(norm.weight, norm.bias),
            *(conv1x1.weight, conv1x1.bias),
            *(conv3x3.weight, conv3x3.bias),
        )
        check_map("EMA", x, groups * k)
        check_tensors("EMA", x, parameters, [(k,), (k,), (k, k, 1, 1), (k,), (k, k, 3, 3), (k,)])
        if (low_precision := autocast_dtype(x)) is not None:
            x = x.to(torch.promote_types(x.dtype, low_precision))
        elif x.dtype != (dtype := conv3x3.weight.dtype):
            raise TypeError(f"EMA has {dtype} weights, but its input is {x.dtype}.")
    if use_kernel(x, "triton", plain):
        return _fused(x, *parameters, norm.eps)
    y = reference.ema(x, groups, norm, conv1x1, conv3x3)
    return y.contiguous(memory_format=memory_format(x))


def _allocate(x: Tensor, *_: Any) -> Tensors:
    return (empty_map(x),)


def _allocate_gradients(dy: Tensor, x: Tensor, parameters: list[Tensor], eps: float) -> Tensors:
    return empty_map(x), x.new_empty(sum(p.numel() for p in parameters), dtype=torch.float32)


def _gradients(needed: Sequence[bool], dy: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    *parameters, eps = rest
    dx, d_parameters = _backward(dy, x, parameters, eps)
    return [dx, *split_gradients(d_parameters, parameters)]


def _unfused(x: Tensor, *rest: Any) -> Tensor:
    norm_weight, norm_bias, strip_weight, strip_bias, conv_weight, conv_bias, eps = rest
    k = len(norm_weight)
    return reference.ema(
        x,
        x.shape[1] // k,
        partial(F.group_norm, num_groups=k, weight=norm_weight, bias=norm_bias, eps=eps),
        partial(F.conv2d, weight=strip_weight, bias=strip_bias),
        partial(F.conv2d, weight=conv_weight, bias=conv_bias, padding=1),
    )


_forward = Operator(
    __name__,
    "ema(Tensor x, Tensor norm_weight, Tensor norm_bias, Tensor strip_weight, Tensor strip_bias,"
    " Tensor conv_weight, Tensor conv_bias, float eps) -> Tensor",
    _allocate,
)
_backward = Operator(
    __name__,
    "ema_backward(Tensor dy, Tensor x, Tensor[] parameters, float eps) -> (Tensor, Tensor)",
    _allocate_gradients,
)
_fused = differentiable(_forward, _gradients, _unfused)
