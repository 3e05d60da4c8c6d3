"""Scaling an image for a model."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rsfast.data.rasters import Raster
from rsfast.data.windows import Window

PADDING = 114  # the grey of what is no part of an image
LONGEST_READ = 8192  # a longer side is reduced as it is read


def scaled_size(size: tuple[int, int], zoom: float) -> tuple[int, int]:
    width, height = (max(1, round(side * zoom)) for side in size)
    return width, height


def fitted_size(size: tuple[int, int], long_side: int) -> tuple[int, int]:
    width, height = (max(1, round(side * long_side / max(size))) for side in size)
    return width, height


def resized(pixels: np.ndarray, bands: int, size: tuple[int, int]) -> Tensor:
    """uint8 (bands, height, width), from what a raster reads. It may share the pixels' memory.

    torch has Pillow's filter, and is 4 times as fast.
    """
    if min(pixels.strides) < 0:
        pixels = pixels.copy()
    planes = torch.from_dlpack(pixels).permute(2, 0, 1)
    if size != pixels.shape[1::-1]:
        batch = torch.from_dlpack(pixels[None]).permute(0, 3, 1, 2)
        planes = F.interpolate(batch, size[::-1], mode="bilinear", antialias=True)[0]
    return planes[:bands]


def read_resized(raster: Raster, size: tuple[int, int], window: Window | None = None) -> Tensor:
    long_side = max(window.size if window else raster.size)
    return resized(
        raster.read(window, -(-long_side // max(LONGEST_READ, 2 * max(size)))), raster.bands, size
    )


def padded_batch(images: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """A model's input, from uint8 images that are padded below and to the right."""
    padded = (
        F.pad(x, (0, size[1] - x.shape[2], 0, size[0] - x.shape[1]), value=PADDING) for x in images
    )
    return torch.stack(list(padded)) / 255
