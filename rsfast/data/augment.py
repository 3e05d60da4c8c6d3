"""Training images: a mosaic of four at a random scale, in any of eight orientations, recoloured."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from rsfast.data.images import PADDING

# An image, and its (N, 5) rows of class, x1, y1, x2, y2.
Labelled = tuple[Image.Image, np.ndarray]

SCALES, BRIGHTNESS, SATURATION = (0.6, 1.5), (0.7, 1.3), (0.5, 1.5)
LEAST_VISIBLE = 0.25  # the share of a cut box that must remain for it to count
LUMA = np.array([0.299, 0.587, 0.114])


def augment(four: Sequence[Labelled], size: int, rng: np.random.Generator) -> Labelled:
    image, rows = _orient(_mosaic(four, size, rng), rng)
    saturation = rng.uniform(*SATURATION)
    colours = rng.uniform(*BRIGHTNESS) * (saturation * np.eye(3) + (1 - saturation) * LUMA)
    return image.convert("RGB", tuple(np.pad(colours, ((0, 0), (0, 1))).ravel())), rows


def _mosaic(four: Sequence[Labelled], size: int, rng: np.random.Generator) -> Labelled:
    """Each quarter around a random point shows a random window of one image."""
    canvas, kept = Image.new("RGB", (size, size), PADDING), []
    centre = rng.integers(size // 4, 3 * size // 4 + 1, 2)
    for index, (image, rows) in enumerate(four):
        after = np.array([index % 2, index // 2], dtype=bool)  # right of, and below, the point
        scale = rng.uniform(*SCALES)
        scaled = np.maximum(1, np.round(np.multiply(image.size, scale))).astype(int)
        extent = np.minimum(scaled, np.where(after, size - centre, centre))
        low, window = np.where(after, centre, centre - extent), rng.integers(scaled - extent + 1)
        source = (
            np.concatenate([window, window + extent]) * np.tile(image.size, 2) / np.tile(scaled, 2)
        )
        patch = image.resize(extent.tolist(), Image.Resampling.BILINEAR, tuple(source))
        canvas.paste(patch, tuple(low.tolist()))

        whole = rows[:, 1:].reshape(-1, 2, 2) * scaled / image.size + (low - window)
        visible = whole.clip(low, low + extent)
        areas = [np.diff(boxes, axis=1).prod((1, 2)) for boxes in (visible, whole)]
        counts = areas[0] >= LEAST_VISIBLE * areas[1]
        kept.append(np.hstack([rows[counts, :1], visible[counts].reshape(-1, 4)]))
    return canvas, np.concatenate(kept)


def _orient(square: Labelled, rng: np.random.Generator) -> Labelled:
    """Seen from above, every flip and quarter turn is as likely as the original."""
    image, rows = square
    mirror_x, mirror_y, swap = rng.random(3) < 0.5
    if mirror_x:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        rows[:, [1, 3]] = image.width - rows[:, [3, 1]]
    if mirror_y:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        rows[:, [2, 4]] = image.height - rows[:, [4, 2]]
    if swap:
        image, rows = image.transpose(Image.Transpose.TRANSPOSE), rows[:, [0, 2, 1, 4, 3]]
    return image, rows
