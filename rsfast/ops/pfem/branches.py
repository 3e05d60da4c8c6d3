"""PFEM's two convolutions. In float32 on a CPU one Winograd kernel does both."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.ops.backend import use_kernel
from rsfast.ops.checks import autocast_dtype, check_map, check_tensors, is_plain_conv
from rsfast.ops.layout import empty_map
from rsfast.ops.operator import Operator, Tensors, differentiable


def pfem_branches(x: Tensor, conv1x1: nn.Conv2d, conv3x3: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """conv1x1(x) and conv3x3(x), all (B, C, H, W)."""
    if is_plain_conv(conv1x1, 1, bias=False) and is_plain_conv(conv3x3, 3, bias=False):
        c, weights = conv1x1.in_channels, (conv1x1.weight, conv3x3.weight)
        check_map("PFEM", x, c)
        check_tensors("PFEM", x, weights, [(c, c, 1, 1), (c, c, 3, 3)])
        # In 16 bits and on a GPU, the libraries have faster arithmetic than this kernel.
        float32 = all(t.dtype is torch.float32 for t in (x, *weights)) and not autocast_dtype(x)
        if x.is_cpu and float32 and use_kernel(x, "cuda") and _kernel_pays(x.shape):
            return _fused(x, *weights)
    return conv1x1(x), conv3x3(x)


def _kernel_pays(shape: Sequence[int]) -> bool:
    """oneDNN measures faster on tiny maps, on very few channels, and with few pixels a weight."""
    batch, channels, height, width = shape
    enough_pixels = batch * height * width >= max(400, channels * channels // 16)
    return enough_pixels and min(channels, height, width) >= 8


def _allocate(x: Tensor, *_: Any) -> Tensors:
    return empty_map(x), empty_map(x)


def _allocate_gradients(
    d_first: Tensor,
    d_second: Tensor,
    x: Tensor,
    weight1x1: Tensor,
    weight3x3: Tensor,
    for_weights: bool,
) -> Tensors:
    rows = x.shape[1] if for_weights else 0
    return empty_map(x), empty_map(weight1x1[:rows]), empty_map(weight3x3[:rows])


def _gradients(needed: Sequence[bool], *tensors: Tensor) -> Sequence[Tensor]:
    for_weights = needed[1] or needed[2]
    found = _backward(*tensors, for_weights)
    return found if for_weights else found[:1]


def _unfused(x: Tensor, weight1x1: Tensor, weight3x3: Tensor) -> Tensors:
    return F.conv2d(x, weight1x1), F.conv2d(x, weight3x3, padding=1)


_forward = Operator(
    "rsfast.ops.pfem",
    "pfem_branches(Tensor x, Tensor weight1x1, Tensor weight3x3) -> (Tensor, Tensor)",
    _allocate,
    "cuda",
)
_backward = Operator(
    "rsfast.ops.pfem",
    "pfem_branches_backward(Tensor d_first, Tensor d_second, Tensor x, Tensor weight1x1,"
    " Tensor weight3x3, bool for_weights) -> (Tensor, Tensor, Tensor)",
    _allocate_gradients,
    "cuda",
)
_fused = differentiable(_forward, _gradients, _unfused, results=2)
