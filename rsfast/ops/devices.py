"""Choosing a device and the precision that suits it, sending data to it, and seeding."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def resolve_device(name: str | int | torch.device | None = None) -> torch.device:
    """Takes cpu, cuda, cuda:1 or the number of a GPU. By default a GPU, if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(f"cuda:{name}" if str(name).isdigit() else name)
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device. Use cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"rsfast has no kernels for {device}. Use cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no {device}: torch sees {torch.cuda.device_count()} GPUs.")
    return device


def training_dtype(device: torch.device) -> torch.dtype:
    """The narrowest type that the hardware multiplies natively."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)[0]
        return (
            torch.bfloat16
            if capability >= 8
            else torch.float16
            if capability == 7
            else torch.float32
        )
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def dtype_named(precision: str) -> torch.dtype | None:
    """None for "auto"."""
    if precision not in ("auto", *DTYPES):
        raise ValueError(f"precision must be auto, {', '.join(DTYPES)}, not {precision!r}.")
    return DTYPES.get(precision)


def inference_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Without gradients, a GPU can do with float16's range, and gains its three more bits."""
    usual = training_dtype(device)
    is_narrow_gpu = device.type == "cuda" and usual is not torch.float32
    return dtype_named(precision) or (torch.float16 if is_narrow_gpu else usual)


def staged(array: np.ndarray, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A copy on the host, from which `device` can read without making the host wait."""
    tensor = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    tensor.numpy()[...] = array
    return tensor


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return (
        f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {torch.get_num_threads()} threads"
    )


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from this seed on the CPU, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
