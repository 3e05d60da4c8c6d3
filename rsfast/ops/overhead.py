"""Whether a map is large enough for a kernel's gain to outweigh the Python that launches it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.backend import current_backend

LEAST_CPU_ELEMENTS = 50_000
# Not measured: eager PyTorch's passes over this much, at a GPU's bandwidth, should take as long as
# the host needs for a fused norm's four Triton launches.
LEAST_BYTES_A_MULTIPROCESSOR = 256 << 10


def repays_a_launch(x: Any) -> bool:
    """For an ordinary (B, C, H, W) tensor. The "fused" back end takes one of any size."""
    if type(x) is not Tensor or x.dim() != 4:
        return False
    large = x.nbytes >= _least_bytes(x.device) if x.is_cuda else x.numel() >= LEAST_CPU_ELEMENTS
    return large or current_backend() == "fused"


@cache
def _least_bytes(gpu: torch.device) -> int:
    return (
        LEAST_BYTES_A_MULTIPROCESSOR * torch.cuda.get_device_properties(gpu).multi_processor_count
    )
