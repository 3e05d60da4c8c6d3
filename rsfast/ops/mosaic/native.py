"""Launches csrc/common/mosaic.h, on the CPU or under CUDA."""

from typing import Any

from torch import Tensor

from rsfast.ops.kernels import shared_kernels


def mosaic(pool: Tensor, patches: Tensor, colours: Tensor, *rest: Any) -> None:
    _shape, padding, _dtype, images = rest
    if pool.storage_offset() % 4:  # the kernel reads aligned words
        pool = pool.clone()
    kernels, place = shared_kernels(pool)
    inputs = (t.contiguous() for t in (pool, patches, colours))
    kernels.mosaic((*inputs, padding, images), place)
