"""Convolutions on a CPU, for the cases where a kernel measures faster than oneDNN.

The kernels read channel slices in place, and take float32 weights under autocast. F.conv2d is their
reference, and on a GPU cuDNN does the work.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.ops.backend import KERNEL_DTYPES, use_kernel
from rsfast.ops.checks import autocast_dtype, check_map, check_tensors, is_plain
from rsfast.ops.convolution import choice
from rsfast.ops.layout import empty_map, memory_format
from rsfast.ops.operator import Operator, Tensors, differentiable


def convolution(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """conv(x), for a (B, C, H, W) map."""
    if not is_plain(conv, nn.Conv2d):
        return conv(x)
    weight, bias = conv.weight, conv.bias
    shape = weight.shape
    check_map("A convolution", x, shape[1] * conv.groups)
    check_tensors("A convolution", x, (weight, bias), (shape, shape[:1]))
    if x.is_cpu and (methods := choice.worthwhile(x, weight, conv.stride[0])):
        low_precision = autocast_dtype(x)
        dtype = low_precision or x.dtype
        agree = weight.dtype in KERNEL_DTYPES if low_precision else weight.dtype is dtype
        able = [m for m in methods if agree and choice.computes(m, x, conv, dtype)]
        if able and use_kernel(x, "cuda") and choice.has_instructions_for(dtype):
            return _fused(x.to(dtype), weight, bias, conv.stride[0], able[0])
    # The libraries would copy a slice in both passes.
    return conv(x.contiguous(memory_format=memory_format(x)))


def _layout(x: Tensor, method: str) -> torch.memory_format:
    return torch.channels_last if method == "direct" else memory_format(x)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, method: str) -> Tensors:
    batch, _, height, width = x.shape
    shape = (batch, weight.shape[0], (height - 1) // stride + 1, (width - 1) // stride + 1)
    return (torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_layout(x, method)),)


def _allocate_gradients(dy: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Tensors:
    _stride, method, for_x, for_weight = options
    return (
        torch.empty_like(x, memory_format=_layout(x, method)) if for_x else x.new_empty(0),
        empty_map(weight) if for_weight else x.new_empty(0),
    )


def _gradients(
    needed: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, bias: Any, *options: Any
) -> list[Tensor | None]:
    dx, d_weight = _backward(dy, x, weight, *options, needed[0], needed[1])
    d_bias = dy.sum((0, 2, 3), dtype=torch.float32) if needed[2] else None
    return [dx if needed[0] else None, d_weight if needed[1] else None, d_bias]


def _unfused(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, _: str) -> Tensor:
    return F.conv2d(x, weight, bias, stride, weight.shape[2] // 2, 1, x.shape[1] // weight.shape[1])


_forward = Operator(
    __name__,
    "convolution(Tensor x, Tensor weight, Tensor? bias, int stride, str method) -> Tensor",
    _allocate,
    "cuda",
)
_backward = Operator(
    __name__,
    "convolution_backward(Tensor dy, Tensor x, Tensor weight, int stride, str method,"
    " bool for_x, bool for_weight) -> (Tensor, Tensor)",
    _allocate_gradients,
    "cuda",
)
_fused = differentiable(_forward, _gradients, _unfused)
