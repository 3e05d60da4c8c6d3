"""Whether an image is resized whole, or taken in parts at a fixed scale."""

import math
from dataclasses import dataclass, replace
from typing import Self

FIT = "fit"
LONGEST_FITTED = 2048  # or twice the model's size, where nothing more is known
SCALES = (1 / 256, 32)

Scale = float | str | None  # a number, FIT, or None for the model's own rule


@dataclass(frozen=True)
class Framing:
    """An image with no side over `fits_up_to` is resized to `imgsz`. Any other is a scene."""

    imgsz: int
    scale: float  # the model's pixels for each of a scene's
    fits_up_to: float

    @classmethod
    def usual(cls, imgsz: int) -> Self:
        return cls(imgsz, 1.0, max(LONGEST_FITTED, 2 * imgsz))

    def is_scene(self, size: tuple[int, int]) -> bool:
        return max(size) > self.fits_up_to

    def at(self, scale: Scale) -> Self:
        if (scale := scale_named(scale)) is None:
            return self
        if isinstance(scale, str):
            return replace(self, fits_up_to=math.inf)
        return replace(self, scale=scale, fits_up_to=0)


def scale_named(scale: Scale) -> Scale:
    if scale is None or scale in (FIT, "auto"):
        return FIT if scale == FIT else None
    try:
        number = float(scale)
    except ValueError:
        number = math.nan
    if not SCALES[0] <= number <= SCALES[1]:
        raise ValueError(
            f"scale must be auto, {FIT}, or a number from {SCALES[0]:.3f} to {SCALES[1]}, "
            f"not {scale}."
        )
    return number
