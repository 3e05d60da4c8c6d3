"""The choice between an op's kernel and its reference."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rsfast.ops import kernels

BACKENDS = ("auto", "fused", "reference")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# One value for the process, not for each thread: autograd's threads must see what forward saw.
_backend = os.environ.get("RSFAST_BACKEND") or "auto"
_warned: set[str] = set()


class BackendError(RuntimeError):
    """The back end is "fused", and the call has no kernel."""


def compile_time_constant[Function: Callable[..., Any]](function: Function) -> Function:
    """As torch.compiler.assume_constant_result, without its import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run ops on their kernels where possible ("auto"), always ("fused") or never ("reference").

    The choice holds for every thread of the process until the block ends.
    """
    global _backend
    if name not in BACKENDS:
        raise ValueError(f"The back end must be one of {', '.join(BACKENDS)}, not {name!r}.")
    previous, _backend = _backend, name
    try:
        yield
    finally:
        _backend = previous


def current_backend() -> str:
    if _backend not in BACKENDS:
        raise ValueError(f"RSFAST_BACKEND must be one of {', '.join(BACKENDS)}, not {_backend!r}.")
    return _backend


def fall_back(reason: str) -> None:
    """Call this before the reference stands in for a kernel."""
    if _backend == "fused":
        raise BackendError(f'The back end is "fused", but {reason}')


def use_kernel(x: Tensor, gpu_kernels: kernels.GpuKernels, plain_layers: bool = True) -> bool:
    """Whether an op should run its kernel on `x`, and not its reference."""
    if current_backend() == "reference" or not _has_kernel(x.device, x.dtype, gpu_kernels):
        return False
    if not plain_layers:
        fall_back("a layer that the kernel stands for was replaced, altered or given a hook.")
    return plain_layers and x.numel() > 0  # an empty tensor needs no kernel


@cache
def _kind_of(device: torch.device) -> str:
    return device.type  # which builds a string each time


@compile_time_constant
def _has_kernel(device: torch.device, dtype: torch.dtype, gpu_kernels: kernels.GpuKernels) -> bool:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        reason = "exported graphs hold only standard operators."
    elif torch._C._are_functorch_transforms_active():
        reason = "there is no kernel for torch.func transforms."
    elif dtype not in KERNEL_DTYPES or (kind := _kind_of(device)) not in ("cpu", "cuda", "meta"):
        reason = f"there is no kernel for {dtype} on {device.type}."
    elif kind == "meta" or (problem := kernels.missing(device, gpu_kernels)) is None:
        return True
    else:
        reason = problem
        if _backend != "fused" and problem not in _warned:
            _warned.add(problem)
            warnings.warn(f"{problem} Until then the slower reference runs.", stacklevel=2)
    fall_back(reason)
    return False
