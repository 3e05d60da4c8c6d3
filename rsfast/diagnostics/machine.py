"""What runs on this machine."""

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
