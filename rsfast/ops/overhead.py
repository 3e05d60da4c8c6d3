"""Whether a map is large enough for a kernel's gain to outweigh the Python that launches it.

Other people's blocks must not get slower, so they have the wider margins. The "fused" back end
takes any map.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.backend import current_backend
from rsfast.ops.layout import is_channels_last

# Elements for each CPU thread, from which the fused form measures faster inside whole models.
LEAST_FOR_3X3, LEAST_FOR_1X1 = 30_000, 200_000
LEAST_FOR_CURVES, LEAST_FOR_RAMPS = 100_000, 800_000  # PyTorch's ReLU is cheap
LEAST_FOR_OWN_NORMS = {True: (60_000, 25_000), False: (120_000, 40_000)}  # by training; ramp, curve
CURVES = ("silu", "hardswish")
LEAST_NCHW_AREA = 150  # the norm's CPU kernel sets up anew for each plane
# Not measured: at a GPU's bandwidth, PyTorch's passes over this much should take as long as the
# host needs for a fused norm's four Triton launches.
LEAST_BYTES_A_MULTIPROCESSOR = 256 << 10


def is_large(x: Any, least: int) -> bool:
    """False for all but an ordinary (B, C, H, W) tensor."""
    if type(x) is not Tensor or x.dim() != 4:
        return False
    if x.is_cuda:
        large = x.nbytes >= _least_bytes(x.device)
    else:
        large = (size := x.numel()) >= 2 * least and size >= least * _threads()
    return current_backend() != "reference" if large else current_backend() == "fused"


def repays_convolution(x: Any, conv: Any) -> bool:
    """Whether ops.convolution is likely to find a kernel for it, and a faster one."""
    if conv.groups > 1 or not is_large(x, LEAST_FOR_3X3) or not x.is_cpu:
        return False
    if current_backend() == "fused" or (conv.kernel_size, conv.stride) == ((3, 3), (1, 1)):
        return True
    if not torch.is_grad_enabled():  # the others gain in the backward pass
        return False
    narrows = conv.out_channels < min(conv.in_channels, 128)
    return conv.kernel_size == (3, 3) or (not narrows and is_large(x, LEAST_FOR_1X1))


def repays_fused_norm(x: Any, activation: str, alone: bool, training: bool) -> bool:
    """`alone` is without a residual, and without a concatenation to write into."""
    curved = activation in CURVES
    if not is_large(x, LEAST_FOR_CURVES if curved else LEAST_FOR_RAMPS):
        return False
    if current_backend() == "fused":
        return True
    if _has_small_planes(x):
        return False
    if curved or not alone:
        return True
    # A ramp gains only in the backward pass, and a bare norm only in the statistics of planes.
    return training and (activation != "identity" or (x.is_cpu and not is_channels_last(x)))


def is_too_small_for_norm(x: Tensor, activation: str, training: bool) -> bool:
    """For ops.norm_act itself, on a CPU."""
    if not x.is_cpu or current_backend() != "auto" or torch.compiler.is_compiling():
        return False
    curved = activation in CURVES
    if x.numel() < LEAST_FOR_OWN_NORMS[training][curved] * _threads():
        return True
    return not curved and _has_small_planes(x)


def _has_small_planes(x: Tensor) -> bool:
    return x.is_cpu and not is_channels_last(x) and x.shape[2] * x.shape[3] < LEAST_NCHW_AREA


def _threads() -> int:
    return min(torch.get_num_threads(), 8)  # beyond which memory limits PyTorch's passes


@cache
def _least_bytes(gpu: torch.device) -> int:
    multiprocessors = torch.cuda.get_device_properties(gpu).multi_processor_count
    return LEAST_BYTES_A_MULTIPROCESSOR * multiprocessors
