"""An image's values as they are stored, and the kind that is held in memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from rsfast.bands import MOST_BANDS, RGB
from rsfast.data.images import orientation_of
from rsfast.data.windows import Window

ALPHA = "alpha"
LONGEST_SIDE = 1 << 20  # float32 boxes still have a sixteenth of a pixel there
_KEPT_MODES = ("L", "LA", "RGB", "RGBA", "RGBX", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


class Source(ABC):
    path: Path | None
    size: tuple[int, int]  # width and height
    block: tuple[int, int]  # of the pixels that are decoded together
    dtype: np.dtype
    roles: Sequence[str | None]  # what the file calls each band: a colour, "infrared" or ALPHA
    nodata: float | None = None
    has_mask = False  # beside any alpha band and nodata value
    is_sequential = False  # whether reading a row decodes all those before it

    @abstractmethod
    def read(self, indexes: Sequence[int], window: Window) -> np.ndarray:
        """(height, width, these bands), perhaps with a spare one after them."""

    def read_mask(self, window: Window) -> np.ndarray:
        """Where the pixels count, if it `has_mask`."""
        return np.ones(window.size[::-1], bool)

    def streaming(self) -> AbstractContextManager[None]:
        """A block within which what has been read is not kept."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """A later read may open it again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        return "The image" if self.path is None else str(self.path)

    def check(self) -> None:
        if self.dtype.kind not in "uif":
            raise ValueError(f"{self.name} has {self.dtype} values. Convert them to real numbers.")
        if max(self.size) > LONGEST_SIDE or len(self.roles) > MOST_BANDS:
            raise ValueError(
                f"{self.name} has {self.size[0]:,} x {self.size[1]:,} pixels and "
                f"{len(self.roles):,} bands. The limits are {LONGEST_SIDE:,} pixels a side and "
                f"{MOST_BANDS:,} bands."
            )


class ArraySource(Source):
    def __init__(self, array: np.ndarray, path: Path | None = None, spare: int = 0) -> None:
        # A first axis this short beside a last one this long has to hold the bands.
        bands_are_first = array.ndim == 3 and array.shape[2] > max(16, 4 * array.shape[0])
        if array.ndim not in (2, 3) or not array.size or bands_are_first:
            raise ValueError(
                f"An image array must be (H, W) or (H, W, bands), not of shape {array.shape}."
            )
        if np.ma.isMaskedArray(array):
            self.has_mask = True
            self._hidden = np.asarray(np.atleast_3d(np.ma.getmaskarray(array)).all(2))
        self.array, self.path, self.dtype = np.atleast_3d(np.asarray(array)), path, array.dtype
        self.size, self.block = (array.shape[1], array.shape[0]), (array.shape[1], 1)
        count = self.array.shape[2] - spare
        self.roles = [*RGB, ALPHA][:count] if count in (3, 4) else [None] * count
        self.check()

    @classmethod
    def of_image(cls, image: Image.Image, path: Path | None = None, *, copy: bool = False) -> Self:
        """Upright, as a viewer shows it. Without `copy`, the image may be changed."""
        turned = orientation_of(image) != 1
        image.load()
        if turned:
            ImageOps.exif_transpose(image := image.copy() if copy else image, in_place=True)
        if image.mode not in _KEPT_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if image.mode == "RGB":  # which Pillow holds with a fourth byte, as torch resizes it
            pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8)
            return cls(pixels.reshape(image.height, image.width, 4), path, spare=1)
        source = cls(np.asarray(image), path)
        if image.mode == "LA":
            source.roles = [None, ALPHA]
        return source

    def read(self, indexes: Sequence[int], window: Window) -> np.ndarray:
        part = self.array[window.slices]
        is_all = list(indexes) == list(range(len(self.roles)))
        return part if is_all else part[..., list(indexes)]

    def read_mask(self, window: Window) -> np.ndarray:
        return ~self._hidden[window.slices]
