"""Boxes and heat maps drawn on an image."""

import math
from contextlib import nullcontext

from PIL import Image, ImageOps
from torch import Tensor

from rsfast.data.drawing import Mark, draw_marks
from rsfast.data.images import MOST_PIXELS_AT_ONCE, ImageSource
from rsfast.data.rasters import Raster
from rsfast.inference.detections import Detections

LONGEST_PREVIEW, MOST_TEXTS = 4096, 300


def draw(source: ImageSource | Raster, found: Detections) -> Image.Image:
    """A copy of the image with each box, its class and its score. A large scene is reduced."""
    with nullcontext(source) if isinstance(source, Raster) else Raster(source) as raster:
        is_large = math.prod(raster.size) > MOST_PIXELS_AT_ONCE or max(raster.size) > 16000
        reduction = raster.reduction_for(LONGEST_PREVIEW) if is_large else 1
        image = raster.picture(reduction=reduction)
    marks = [
        ([value / reduction for value in box], label, text if len(found) <= MOST_TEXTS else "")
        for box, label, text in marks_for(found)
    ]
    sides = (found.boxes[:, 2:] - found.boxes[:, :2]).float()
    draw_marks(image, marks, float(sides.median()) / reduction / 8 if len(found) else 1)
    return image


def marks_for(found: Detections) -> list[Mark]:
    """The best last, so that they are drawn on top."""
    rows = zip(found.rows()[::-1], found.labels.tolist()[::-1], strict=True)
    return [(box, label, f"{name} {score:.2f}") for (box, score, name), label in rows]


def draw_heat(source: ImageSource | Raster, heat: Tensor) -> Image.Image:
    """A copy of the image under an (H, W) heat map in 0..1: dark blue, then red, then yellow."""
    levels = Image.fromarray((heat * 255).round().byte().numpy())
    colours = ImageOps.colorize(levels, black="#000050", mid="#ff2000", white="#ffff40")
    with nullcontext(source) if isinstance(source, Raster) else Raster(source) as raster:
        return Image.blend(raster.picture(), colours, 0.5)
