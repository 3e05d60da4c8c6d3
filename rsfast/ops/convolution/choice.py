"""Which convolutions the CPU kernels take. The limits are where oneDNN measures faster."""

from typing import Literal

import torch
from torch import Tensor, nn

from rsfast.ops import kernels
from rsfast.ops.backend import compile_time_constant
from rsfast.ops.devices import HAS_AMX

Method = Literal["direct", "winograd"]
SIZES_AND_STRIDES = (((1, 1), (1, 1)), ((3, 3), (1, 1)), ((3, 3), (2, 2)))
PIXELS_A_THREAD = 400  # of the output. They pay for preparing the weights.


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


def pays(method: Method, x: Tensor, conv: nn.Conv2d, dtype: torch.dtype) -> bool:
    threads, weight = _threads(dtype), conv.weight
    pixels = x.shape[0] * x.shape[2] * x.shape[3] // conv.stride[0] ** 2
    if method == "direct":  # it gains in the backward pass
        suits = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        return suits and 0 < PIXELS_A_THREAD * threads <= pixels
    narrow = max(weight.shape[0], weight.shape[1]) <= 64
    fills_tiles = x.shape[2] >= 7 and x.shape[3] >= 7
    return fills_tiles and 0 < PIXELS_A_THREAD * threads <= pixels * (2 if narrow else 1)


@compile_time_constant
def _threads(dtype: torch.dtype) -> int:
    """How many would share the work. 0 where oneDNN has faster instructions than the kernels."""
    if dtype is torch.bfloat16:
        competes = kernels.instruction_set() == "avx512bf16" and not HAS_AMX
    else:
        competes = kernels.instruction_set() != "baseline"
    return max(2, torch.get_num_threads()) if competes else 0
