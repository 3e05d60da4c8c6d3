"""Any image as a model reads it: the chosen bands, scaled to 8 bits, a window at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from PIL import Image

from rsfast.bands import EIGHT_BITS, RGB, Bands, Limits, Scaling
from rsfast.data.images import ImageSource, files_for, opened
from rsfast.data.rasters.choice import Choice
from rsfast.data.rasters.scaling import scaling_for, to_bytes
from rsfast.data.rasters.source import ArraySource, Source
from rsfast.data.windows import Window

PIECE_BYTES = 8 << 20  # of raw values at a time


class Raster(AbstractContextManager["Raster"]):
    """Any thread may read it. With `window`, it is that part of its source.

    Deep values follow `limits` if they are given, or else `scaling` if it is for such values, or
    else an estimate from the whole source.
    """

    def __init__(
        self,
        source: ImageSource,
        bands: Bands = RGB,
        scaling: Scaling = (),
        limits: Limits | None = None,
        window: Window | None = None,
    ) -> None:
        self.source = open_source(source, bands)
        self.choice = choice = Choice(self.source, bands)
        self.window = window or Window(0, 0, *self.source.size)
        self.size, self.bands = self.window.size, len(choice.indexes)
        self.scaling = (limits,) * self.bands if limits else scaling_for(choice, scaling)
        self._is_as_stored = self.source.dtype == np.uint8 and {*self.scaling} == {EIGHT_BITS}

    def __exit__(self, *_: object) -> None:
        self.source.close()

    def read(self, window: Window | None = None, reduction: int = 1) -> np.ndarray:
        """uint8 (height, width, the bands and perhaps a spare one), not to be written to.

        Each pixel is the mean of a square of `reduction` a side. Masked pixels are black.
        """
        window = (window or Window(0, 0, *self.size)).within(self.window)
        pieces = list(self._pieces(window, reduction))
        if len(pieces) == 1 and reduction == 1:
            return self._read_piece(window)
        width, height = (-(-side // reduction) for side in window.size)
        planes = np.empty((self.bands, height, width), np.uint8)
        with self.source.streaming():
            for piece in pieces:
                top, left = (
                    (piece.top - window.top) // reduction,
                    (piece.left - window.left) // reduction,
                )
                for plane, band in zip(
                    planes, self._read_piece(piece).transpose(2, 0, 1), strict=False
                ):
                    if reduction > 1:
                        band = np.asarray(Image.fromarray(band).reduce(reduction))
                    plane[top : top + band.shape[0], left : left + band.shape[1]] = band
        return planes.transpose(1, 2, 0)

    def reduction_for(self, long_side: int) -> int:
        """The least that leaves no side longer."""
        return -(-max(self.size) // long_side)

    def picture(self, window: Window | None = None, reduction: int = 1) -> Image.Image:
        """In RGB: the first three bands, or the first as grey."""
        pixels = self.read(window, reduction)
        return Image.fromarray(pixels[..., :3] if self.bands > 2 else pixels[..., 0]).convert("RGB")

    def _read_piece(self, window: Window) -> np.ndarray:
        values, shown = self.choice.read(window)
        pixels = values if self._is_as_stored else to_bytes(values, self.scaling)
        return pixels if shown is None else pixels * shown[..., None]

    def _pieces(self, window: Window, reduction: int) -> Iterator[Window]:
        """Of whole blocks, as far as the window starts on one, and of whole reduced pixels."""
        if self._is_as_stored and reduction == 1:
            yield window
            return
        pixels = PIECE_BYTES // (self.bands * self.source.dtype.itemsize)
        across, down = self.source.block
        width = min(window.width, across * max(1, pixels // (across * down)))
        height = max(1, pixels // width)
        height -= height % down if height > down else 0
        width, height = (side + -side % reduction for side in (width, height))
        for top in range(0, window.height, height):
            for left in range(0, window.width, width):
                size = min(width, window.width - left), min(height, window.height - top)
                yield Window(left, top, *size).within(window)


def open_source(source: ImageSource, bands: Bands = RGB) -> Source:
    """A pair of files, if the bands need both, is one source."""
    if isinstance(source, Image.Image):
        return ArraySource.of_image(source, copy=True)
    if isinstance(source, np.ndarray):
        return ArraySource(source)
    first, *second = files_for(Path(source), bands)
    if second:
        with Raster(first) as colours, Raster(second[0], bands[3:]) as infrared:
            if colours.size != infrared.size:
                raise ValueError(f"{first} and {second[0].name} differ in size.")
            return ArraySource(np.dstack([colours.read()[..., :3], infrared.read()[..., 0]]), first)
    with opened(first) as image:
        if not isinstance(image, str):
            return ArraySource.of_image(image, first)
    from rsfast.data.rasters.gdal import GdalSource  # rasterio is slow to import

    return GdalSource(first, image)
