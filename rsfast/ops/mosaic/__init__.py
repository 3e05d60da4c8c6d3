"""Augmentation in one launch: decoded images in, a channels-last batch out."""

from typing import Any

import torch
from torch import Tensor

from rsfast.ops.backend import use_kernel
from rsfast.ops.checks import check_tensors
from rsfast.ops.mosaic import reference
from rsfast.ops.operator import Operator, Tensors

PATCH_FIELDS = 13
LARGEST_SLOT = 2**33 - 4  # bytes: the kernel counts a slot's 32-bit words in 31 bits


def padded_bands(bands: int) -> int:
    """The bytes of a pixel in a pool. The kernel reads four bands at a time."""
    return bands + -bands % 4


def mosaic(
    pool: Tensor,
    patches: Tensor,
    colours: Tensor,
    shape: tuple[int, int, int],
    padding: float = 0.0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Paint B images of `shape` (bands, height, width) in 0..1, from patches of source images.

    `pool` is uint8 (slots, pixels, padded_bands(bands)). Each slot starts with one image, row after
    row. `patches` is (B, N, 13): a slot and its image's width and height; the left, top, right and
    bottom of a rectangle of the output; and a 2x3 matrix from the output's x and y to the source's.
    Sampling is bilinear, later patches cover earlier ones, and the rest is `padding` out of 255.
    `colours` is (B, 2): factors for each image's brightness and saturation.
    """
    depth = padded_bands(shape[0])
    if pool.dtype is not torch.uint8 or pool.shape[2:] != (depth,) or not pool.numel():
        raise ValueError(
            f"{shape[0]} bands need a uint8 pool of (slots, pixels, {depth}), "
            f"not {pool.dtype} of {tuple(pool.shape)}."
        )
    if pool.shape[1] * depth > LARGEST_SLOT:
        raise ValueError(f"A slot may have up to 8 GB, not {pool.shape[1]} x {depth} bytes.")
    if min(shape) < 1 or patches.dim() != 3 or not dtype.is_floating_point:
        raise ValueError(
            "A mosaic needs a positive shape, (B, N, 13) patches, and a floating-point dtype, "
            f"not {shape}, {tuple(patches.shape)} and {dtype}."
        )
    shapes = [(*patches.shape[:2], PATCH_FIELDS), (patches.shape[0], 2)]
    check_tensors("A mosaic", pool, [patches, colours], shapes)
    exact = torch.promote_types(dtype, torch.float32)
    patches, colours = patches.detach().to(exact), colours.detach().to(exact)
    if use_kernel(patches, "cuda"):
        return _paint(pool, patches, colours, shape, padding, dtype)
    images = reference.mosaic(pool, patches, colours, shape, padding)
    return images.to(dtype, memory_format=torch.channels_last)


def _allocate(pool: Tensor, patches: Tensor, *rest: Any) -> Tensors:
    _colours, (bands, height, width), _padding, dtype = rest
    images = pool.new_empty(patches.shape[0], height, width, bands, dtype=dtype)
    return (images.permute(0, 3, 1, 2),)


_paint = Operator(
    __name__,
    "mosaic(Tensor pool, Tensor patches, Tensor colours, SymInt[] shape, float padding,"
    " ScalarType dtype) -> Tensor",
    _allocate,
    "cuda",
)
