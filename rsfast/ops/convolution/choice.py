"""Which convolutions the CPU kernels take. The limits are where oneDNN measures faster."""

from typing import Literal

import torch
from torch import Tensor, nn

from rsfast.ops import kernels
from rsfast.ops.backend import compile_time_constant
from rsfast.ops.devices import HAS_AMX

Method = Literal["direct", "winograd", "depthwise", "planar"]
SIZES_AND_STRIDES = (((1, 1), (1, 1)), ((3, 3), (1, 1)), ((3, 3), (2, 2)))
PIXELS_A_THREAD = 400  # of the output. They pay for preparing the weights.
LEAST_TO_WIDEN = 50_000  # multiplications
LEAST_FOR_ONEDNN = 20_480  # PyTorch gives a single map of up to this many elements to a plain GEMM


def worthwhile(x: Tensor, weight: Tensor, conv: nn.Conv2d, dtype: torch.dtype) -> list[Method]:
    """The methods that would be faster at this size, best first."""
    (batch, channels, height, width), (outputs, inputs, down, across) = x.shape, weight.shape
    threads, pixels = _threads(), batch * height * width // conv.stride[0] ** 2
    least = PIXELS_A_THREAD * max(2, threads)
    methods: list[Method] = []
    trains = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if down == 5 and pixels >= least and (trains or (outputs >= 64 and x.stride(1) == 1)):
        methods.append("depthwise")
    fills_tiles = down == 3 and height >= 7 and width >= 7 and inputs >= 8
    if fills_tiles and pixels * (4 if outputs <= 128 and inputs <= 128 else 1) >= least:
        methods.append("winograd")
    if trains and pixels >= least:  # it gains in the backward pass
        methods.append("direct")
    # The rest gain little, and would have a compiler specialise on more sizes.
    if torch.compiler.is_compiling() or dtype is not torch.float32:
        return methods
    last = x.stride(1) == 1
    if conv.groups > 4:
        if x.numel() <= LEAST_FOR_ONEDNN:
            methods += ["depthwise", "planar"]
    elif channels != inputs or down != across or conv.dilation != (1, 1):
        if not last or trains or weight.numel() <= 8_000:
            methods.append("planar")
    elif down > 3:
        if pixels * weight.numel() <= 1_500_000 if last else outputs <= 64 or x.numel() <= 1_500:
            methods.append("planar")
    elif not _is_a_plain_gemm(x, down, threads) and (not last or x.numel() <= 256_000):
        methods.append("direct" if last else "planar")  # oneDNN is slow to start, and reorders NCHW
    return methods


def _is_a_plain_gemm(x: Tensor, size: int, threads: int) -> bool:
    """For PyTorch, which then starts sooner than a kernel would."""
    batch = x.shape[0]
    return (batch == 1 and x.numel() <= LEAST_FOR_ONEDNN) or (size == threads == 1 and batch < 16)


def computes(
    method: Method, x: Tensor, conv: nn.Conv2d, size: torch.Size, dtype: torch.dtype
) -> bool:
    if method == "planar":
        (down, across), dilation = size, conv.dilation[0]
        return (
            dtype is torch.float32
            and conv.padding == (down // 2 * dilation, across // 2 * dilation)
            and (conv.stride, conv.dilation) == ((1, 1), (dilation, dilation))
            and down % 2 == across % 2 == 1
            and conv.padding_mode == "zeros"
        )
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


def repays_widening(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether a 16-bit convolution is faster in float32, with its casts."""
    return is_emulated(dtype) and (
        torch.compiler.is_compiling() or x.numel() // x.shape[1] * weight.numel() >= LEAST_TO_WIDEN
    )


@compile_time_constant
def is_emulated(dtype: torch.dtype) -> bool:
    """Whether PyTorch convolves it without oneDNN, and so tens of times slower than float32."""
    if not torch.backends.mkldnn.is_available() or dtype not in (torch.bfloat16, torch.float16):
        return False
    name = "bf16" if dtype is torch.bfloat16 else "fp16"
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


@compile_time_constant
def _threads() -> int:
    return torch.get_num_threads()
