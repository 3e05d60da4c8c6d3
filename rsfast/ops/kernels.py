"""Which kernels this machine can run: the C++ extension, its CUDA part, and Triton."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal

import torch

GpuKernels = Literal["triton", "cuda"]

# Stands in for an instruction set: CPU tensors go to the Triton kernels, under TRITON_INTERPRET=1.
INTERPRETER = "interpreter"
# The CPU runs tasks in the order 0, step, 2 step ... A large prime shuffles them, as a GPU would.
TASK_STEP = 1

_forced = os.environ.get("RSFAST_ISA", "")


@cache
def extension() -> ModuleType:
    return import_module("rsfast._native")


@cache
def has_extension() -> bool:
    try:
        extension()
    except ImportError:
        return False
    return True


@cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU and this build share, fastest first."""
    return tuple(extension().instruction_sets())


def instruction_set() -> str:
    if _forced in ("", INTERPRETER):
        return instruction_sets()[0]
    if _forced not in instruction_sets():
        choices = ", ".join(instruction_sets())
        raise ValueError(f"RSFAST_ISA is {_forced!r}, but this machine has only {choices}.")
    return _forced


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Force one build of the CPU kernels, as RSFAST_ISA does."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def cpu_kernels() -> ModuleType:
    return getattr(extension(), instruction_set())


def shared_kernels(x: torch.Tensor) -> tuple[ModuleType, tuple[int, int]]:
    """The CPU or CUDA build of csrc/common's kernels, and their last argument: where to run."""
    if x.is_cuda:
        return extension().cuda, (x.get_device(), stream_of(x))
    return cpu_kernels(), (torch.get_num_threads(), TASK_STEP)


def stream_of(x: torch.Tensor) -> int:
    """As torch.cuda.current_stream, without the microseconds that its Python takes."""
    return torch._C._cuda_getCurrentRawStream(x.get_device())


def runs_triton(tensor: torch.Tensor) -> bool:
    """For an op that has Triton kernels: whether this tensor goes to them."""
    return tensor.is_cuda or _forced == INTERPRETER


@cache
def missing(device: torch.device, gpu_kernels: GpuKernels) -> str | None:
    """The cause and the cure, if an op's kernels cannot run on this CPU or GPU."""
    if device.type == "cuda" and gpu_kernels == "triton":
        return _missing_triton(device)
    try:
        native = extension()
    except ImportError as error:
        return (
            f"rsfast's compiled extension did not load ({error}). Build it with `pip install .`, "
            "or with `pip install -e .` to run from inside the checkout."
        )
    if device.type == "cpu":
        return None
    if not hasattr(native, "cuda"):
        return "rsfast was built without CUDA. Reinstall it with RSFAST_CUDA=1 set."
    with torch.cuda.device(device):
        cause = native.cuda.obstacle(torch.cuda.current_device())
    if cause:
        return (
            f"rsfast's CUDA kernels cannot run on {device} ({cause}). Update the NVIDIA driver, "
            "or reinstall rsfast with CUDACXX set to an nvcc that this driver and GPU support."
        )
    return None


def _missing_triton(device: torch.device) -> str | None:
    try:
        probe = import_module("rsfast.ops.triton_common").probe
    except ImportError as error:
        return f"Triton did not load ({error}). Install a CUDA build of torch, which includes it."
    try:
        with torch.cuda.device(device):
            probe[(1,)]()
    except Exception as error:  # compiler, driver and loader errors share no base class
        return (
            f"Triton cannot run on {device} ({error}). It needs a C compiler, Python's headers "
            "and an NVIDIA driver as new as torch's CUDA version."
        )
    return None
