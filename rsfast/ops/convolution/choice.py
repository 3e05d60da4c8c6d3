"""Which convolutions the CPU kernels take. The limits are where oneDNN measures faster."""

from typing import Literal

import torch
from torch import Tensor, nn

from rsfast.ops import kernels
from rsfast.ops.backend import compile_time_constant
from rsfast.ops.devices import HAS_AMX

Method = Literal["direct", "winograd", "depthwise"]
SIZES_AND_STRIDES = (((1, 1), (1, 1)), ((3, 3), (1, 1)), ((3, 3), (2, 2)))
PIXELS_A_THREAD = 400  # of the output. They pay for preparing the weights.


def worthwhile(x: Tensor, weight: Tensor, stride: int) -> list[Method]:
    """The methods that would be faster at this size, best first."""
    (batch, _, height, width), (outputs, inputs, size, _) = x.shape, weight.shape
    pixels, least = batch * height * width // stride**2, PIXELS_A_THREAD * _threads()
    methods: list[Method] = []
    trains = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if size == 5 and pixels >= least and (trains or (outputs >= 64 and x.stride(1) == 1)):
        methods.append("depthwise")
    narrow = outputs <= 64 and inputs <= 64
    fills_tiles = size == 3 and height >= 7 and width >= 7 and inputs >= 8
    if fills_tiles and pixels * (2 if narrow else 1) >= least:
        methods.append("winograd")
    if trains and pixels >= least:  # it gains in the backward pass
        methods.append("direct")
    return methods


def computes(method: Method, x: Tensor, conv: nn.Conv2d, dtype: torch.dtype) -> bool:
    size = conv.weight.shape[2:]
    if method == "winograd":
        suits = dtype is torch.float32 and (size, conv.stride) == ((3, 3), (1, 1))
    elif method == "depthwise":
        suits = dtype is torch.float32 and (size, conv.stride) == ((5, 5), (1, 1))
        suits = suits and conv.in_channels == conv.out_channels > 1
    else:
        suits = (
            dtype in (torch.float32, torch.bfloat16) and (size, conv.stride) in SIZES_AND_STRIDES
        )
        suits = suits and x.stride(1) == 1
    return (
        suits
        and conv.padding == (size[0] // 2, size[1] // 2)
        and conv.padding_mode == "zeros"
        and conv.dilation == (1, 1)
        and conv.groups == (conv.in_channels if method == "depthwise" else 1)
    )


@compile_time_constant
def has_instructions_for(dtype: torch.dtype) -> bool:
    """Whether the kernels have the fastest that oneDNN would use."""
    if dtype is torch.bfloat16:
        return kernels.instruction_set() == "avx512bf16" and not HAS_AMX
    return kernels.instruction_set() != "baseline"


@compile_time_constant
def _threads() -> int:
    return max(2, torch.get_num_threads())
