"""Process-wide settings that make training faster. Each holds for one block."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

TRIM_THRESHOLD, MMAP_THRESHOLD, MOST_MAPPINGS = -1, -3, -4  # mallopt's numbers for its settings
KEEPING = {TRIM_THRESHOLD: -1, MOST_MAPPINGS: 0}
# They cannot be read. glibc reaches these values by itself, once large blocks have been freed.
USUAL = {TRIM_THRESHOLD: 64 << 20, MMAP_THRESHOLD: 32 << 20, MOST_MAPPINGS: 65536}

_keeping = False


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Otherwise glibc returns each step's maps to the system, and the next step faults them in."""
    global _keeping
    if _keeping or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, _keeping = ctypes.CDLL(None), True
    for setting in KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        _keeping = False
        for setting in USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


@contextmanager
def timing_convolutions() -> Iterator[None]:
    """Have cuDNN time its algorithms on each new shape. That pays only where shapes repeat."""
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, not torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        cudnn.benchmark = before
