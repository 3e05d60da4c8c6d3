"""What runs on this machine."""

import ctypes
import platform

import torch

from rsfast.ops import kernels
from rsfast.ops.backend import current_backend
from rsfast.ops.devices import describe


def describe_machine(device: torch.device) -> dict[str, str]:
    """The hardware, torch's version, the back end, and the kernels or why there are none."""
    if problem := kernels.missing(device, "triton") or kernels.missing(device, "cuda"):
        available = f"missing: {problem}"
    else:
        available = "Triton and CUDA" if device.type == "cuda" else kernels.instruction_set()
    return {
        "device": describe(device),
        "torch": str(torch.__version__),
        "backend": current_backend(),
        "kernels": available,
    }


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system, for the rest of this process.

    Otherwise page faults come and go with the heap's history. They can triple eager PyTorch's
    time, which would flatter the kernels.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # mallopt's names for them
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
