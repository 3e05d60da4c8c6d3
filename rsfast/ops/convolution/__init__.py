"""Convolutions on a CPU, for the cases where a kernel measures faster than oneDNN.

The kernels read channel slices in place, and take float32 weights under autocast. F.conv2d is their
reference, and on a GPU cuDNN does the work. An operator's `step` is the planar kernel's dilation,
and the others' stride.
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
    check_tensors("A convolution", x, (weight, bias), (shape, (shape[0],)))
    if x.is_cpu:
        low_precision = autocast_dtype(x)
        if weight.dtype in KERNEL_DTYPES if low_precision else weight.dtype is x.dtype:
            return _on_cpu(x, weight, bias, conv, low_precision or x.dtype)
    return _by_library(x, weight, bias, conv)


def _on_cpu(x: Tensor, weight: Tensor, bias: Any, conv: nn.Conv2d, dtype: torch.dtype) -> Tensor:
    for method in choice.worthwhile(x, weight, conv, dtype):
        if not choice.computes(method, x, conv, weight.shape[2:], dtype):
            continue
        if use_kernel(x, "cuda") and choice.has_instructions_for(dtype):
            step = conv.dilation if method == "planar" else conv.stride
            return _fused(x if x.dtype is dtype else x.to(dtype), weight, bias, step[0], method)
        break
    is_narrow = dtype is not torch.float32
    if is_narrow and choice.repays_widening(x, weight, dtype) and use_kernel(x, "cuda"):
        # Rounded first, as autocast would round them.
        wide: list[Any] = [t if t is None else t.to(dtype).float() for t in (x, weight, bias)]
        with torch.autocast("cpu", enabled=False):
            return _on_cpu(wide[0], wide[1], wide[2], conv, torch.float32).to(dtype)
    return _by_library(x, weight, bias, conv)


def _by_library(x: Tensor, weight: Tensor, bias: Tensor | None, conv: nn.Conv2d) -> Tensor:
    # It would copy a slice in both passes.
    return conv._conv_forward(x.contiguous(memory_format=memory_format(x)), weight, bias)


def _layout(x: Tensor, method: str) -> torch.memory_format:
    return torch.channels_last if method == "direct" else memory_format(x)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, step: int, method: str) -> Tensors:
    (batch, _, height, width), stride = x.shape, step if method == "direct" else 1
    shape = (batch, weight.shape[0], (height - 1) // stride + 1, (width - 1) // stride + 1)
    return (torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_layout(x, method)),)


def _allocate_gradients(dy: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Tensors:
    _step, method, for_x, for_weight = options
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


def _unfused(x: Tensor, weight: Tensor, bias: Tensor | None, step: int, method: str) -> Tensor:
    stride, dilation = (1, step) if method == "planar" else (step, 1)
    padding = [size // 2 * dilation for size in weight.shape[2:]]
    return F.conv2d(x, weight, bias, stride, padding, dilation, x.shape[1] // weight.shape[1])


_forward = Operator(
    __name__,
    "convolution(Tensor x, Tensor weight, Tensor? bias, int step, str method) -> Tensor",
    _allocate,
    "cuda",
)
_backward = Operator(
    __name__,
    "convolution_backward(Tensor dy, Tensor x, Tensor weight, int step, str method,"
    " bool for_x, bool for_weight) -> (Tensor, Tensor)",
    _allocate_gradients,
    "cuda",
)
_fused = differentiable(_forward, _gradients, _unfused)
