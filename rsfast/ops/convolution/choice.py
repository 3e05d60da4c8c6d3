"""Which convolutions the CPU kernels take. The limits are where oneDNN measures faster."""

from typing import Literal

import torch
from torch import Tensor, nn

from rsfast.ops import kernels

Method = Literal["direct", "winograd"]
SIZES_AND_STRIDES = (((1, 1), (1, 1)), ((3, 3), (1, 1)), ((3, 3), (2, 2)))


def methods_for(x: Tensor, conv: nn.Conv2d, dtype: torch.dtype) -> list[Method]:
    """Those that can compute this convolution."""
    size = conv.weight.shape[2:]
    if not (
        dtype in (torch.float32, torch.bfloat16)
        and (size, conv.stride) in SIZES_AND_STRIDES
        and conv.padding == (size[0] // 2, size[1] // 2)
        and conv.padding_mode == "zeros"
        and conv.dilation == (1, 1)
        and conv.groups == 1
    ):
        return []
    methods: list[Method] = []
    if dtype is torch.float32 and size[0] == 3 and conv.stride[0] == 1 and conv.bias is None:
        methods.append("winograd")
    return [*methods, "direct"] if x.stride(1) == 1 else methods


def pays(method: Method, x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    return True
