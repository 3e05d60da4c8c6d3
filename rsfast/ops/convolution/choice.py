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
# Up to these, oneDNN takes longer to start than a kernel to finish.
MOST_GROUPS, MOST_IRREGULAR_WEIGHTS = 4, 8_000
MOST_PRODUCTS_OF_A_WIDE_KERNEL, MOST_FOR_CHANNELS_LAST = 1_500_000, 256_000


def worthwhile(x: Tensor, weight: Tensor, conv: nn.Conv2d, dtype: torch.dtype) -> list[Method]:
    """The methods that would be faster at this size, best first."""
    batch, _, height, width = x.shape
    threads, pixels = _threads(), batch * height * width // conv.stride[0] ** 2
    trains = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    methods = _computing_faster(x, weight, pixels, threads, trains)
    # The rest gain little, and would have a compiler specialise on more sizes.
    if dtype is torch.float32 and not torch.compiler.is_compiling():
        methods += _starting_sooner(x, weight, conv, pixels, threads, trains)
    return methods


def _computing_faster(
    x: Tensor, weight: Tensor, pixels: int, threads: int, trains: bool
) -> list[Method]:
    (outputs, inputs, size, _), least = weight.shape, PIXELS_A_THREAD * max(2, threads)
    methods: list[Method] = []
    if size == 5 and pixels >= least and (trains or (outputs >= 64 and x.stride(1) == 1)):
        methods.append("depthwise")
    fills_tiles = size == 3 and x.shape[2] >= 7 and x.shape[3] >= 7 and inputs >= 8
    has_few_weights = outputs <= 128 and inputs <= 128
    if fills_tiles and pixels * (4 if has_few_weights else 1) >= least:
        methods.append("winograd")
    if trains and pixels >= least:  # it gains in the backward pass
        methods.append("direct")
    return methods


def _starting_sooner(
    x: Tensor, weight: Tensor, conv: nn.Conv2d, pixels: int, threads: int, trains: bool
) -> list[Method]:
    """oneDNN sets up at each call, and reorders an NCHW map."""
    (outputs, _, down, across), channels_last = weight.shape, x.stride(1) == 1
    if conv.groups > MOST_GROUPS:
        return ["depthwise", "planar"] if x.numel() <= LEAST_FOR_ONEDNN else []
    if conv.groups > 1 or down != across or conv.dilation != (1, 1):
        gains = not channels_last or trains or weight.numel() <= MOST_IRREGULAR_WEIGHTS
    elif down > 3 and channels_last:
        gains = pixels * weight.numel() <= MOST_PRODUCTS_OF_A_WIDE_KERNEL
    elif down > 3:
        gains = outputs <= 64 or x.numel() <= 1_500
    elif _is_a_plain_gemm(x, down, threads):
        return []
    elif channels_last:
        return ["direct"] if x.numel() <= MOST_FOR_CHANNELS_LAST else []
    else:
        gains = True
    return ["planar"] if gains else []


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
