"""Boxes and heat maps drawn on an image."""

from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from rsfast.data.images import ImageSource, read_image
from rsfast.inference.detector import Detections


def draw(source: ImageSource, found: Detections) -> Image.Image:
    """A copy of the image with each box, its class and its score."""
    image = read_image(source)
    pen, line = ImageDraw.Draw(image), max(1, round(max(image.size) / 500))
    font = ImageFont.load_default(max(10, 6 * line))
    for box, score, name in reversed(found.rows()):  # the best on top
        # Golden-angle steps keep neighbouring classes' hues far apart.
        colour = ImageColor.getrgb(f"hsv({(50 + found.names.index(name) * 137.5) % 360},75%,100%)")
        pen.rectangle(box, outline=colour, width=line)
        text = f"{name} {score:.2f}"
        _, _, width, height = pen.textbbox((1, 1), text, font=font)
        x, y = max(0, min(box[0], image.width - width - 1)), max(0, box[1] - height - 1)
        pen.rectangle((x, y, x + width + 1, y + height + 1), fill=colour)
        pen.text((x + 1, y), text, fill="black", font=font)
    return image


def draw_heat(source: ImageSource, heat: Tensor) -> Image.Image:
    """A copy of the image under an (H, W) heat map in 0..1: dark blue, then red, then yellow."""
    levels = Image.fromarray((heat * 255).round().byte().numpy())
    colours = ImageOps.colorize(levels, black="#000050", mid="#ff2000", white="#ffff40")
    return Image.blend(read_image(source), colours, 0.5)
