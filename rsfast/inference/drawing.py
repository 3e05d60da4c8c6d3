"""Boxes and heat maps drawn on an image."""

from PIL import Image, ImageOps
from torch import Tensor

from rsfast.data.drawing import Mark, draw_marks
from rsfast.data.images import ImageSource, read_image
from rsfast.inference.detector import Detections


def draw(source: ImageSource, found: Detections) -> Image.Image:
    """A copy of the image with each box, its class and its score."""
    draw_marks(image := read_image(source), marks_for(found))
    return image


def marks_for(found: Detections) -> list[Mark]:
    """The best last, so that they are drawn on top."""
    rows = zip(found.rows()[::-1], found.labels.tolist()[::-1], strict=True)
    return [(box, label, f"{name} {score:.2f}") for (box, score, name), label in rows]


def draw_heat(source: ImageSource, heat: Tensor) -> Image.Image:
    """A copy of the image under an (H, W) heat map in 0..1: dark blue, then red, then yellow."""
    levels = Image.fromarray((heat * 255).round().byte().numpy())
    colours = ImageOps.colorize(levels, black="#000050", mid="#ff2000", white="#ffff40")
    return Image.blend(read_image(source), colours, 0.5)
