"""Files that rasterio reads a window at a time."""

import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError

from rsfast.bands import RGB
from rsfast.data.images import naming
from rsfast.data.rasters.source import ALPHA, Source
from rsfast.data.windows import Window

CACHE, STREAMING_CACHE = "GDAL_CACHEMAX", 32 << 20  # its default is a twentieth of the memory
_ROLES = {name: name for name in (*RGB, ALPHA)} | dict.fromkeys(
    ("nir", "nir1", "infrared", "nearinfrared", "nearir"), "infrared"
)
_lock = threading.Lock()  # for the warnings' filters and the cache's size, which a process shares
_streams: list[int] = []  # for each block of `streaming`, the size to go back to


@contextmanager
def reading(path: Path) -> Iterator[None]:
    # Without these, GDAL fills in the rest of a truncated JPEG or PNG.
    strict = rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=True, GDAL_PNG_WHOLE_IMAGE_OPTIM=False)
    with naming(path), strict:
        try:
            yield
        except (RasterioError, CPLE_BaseError, CRSError) as error:
            while error.__cause__:
                error = error.__cause__
            raise ValueError(error) from None


def open_dataset(path: Path, driver: str) -> Any:
    with reading(path), _lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        return rasterio.open(path.absolute(), driver=driver, sharing=False)


class GdalSource(Source):
    """Each thread that reads at the same time gets a handle of its own."""

    path: Path

    def __init__(self, path: Path, driver: str) -> None:
        self.path, self.driver, self.is_sequential = path, driver, driver in ("PNG", "JPEG")
        self._idle = [file := open_dataset(path, driver)]
        self._turn = threading.Lock() if self.is_sequential else nullcontext()
        with reading(path):
            self._describe(file)
        self.check()

    def _describe(self, file: Any) -> None:
        if not file.count or len(set(file.dtypes)) > 1:
            raise ValueError("it has no bands, or bands of different types")
        self.size, self.block = (file.width, file.height), file.block_shapes[0][::-1]
        self.dtype = np.dtype(file.dtypes[0].replace("complex_int16", "complex64"))
        self.nodata, self.has_mask = file.nodata, file.mask_flag_enums[0] == [MaskFlags.per_dataset]
        self.roles, self._palette = _roles_of(file), None
        if file.colorinterp[0] is ColorInterp.palette:
            colours = file.colormap(1)
            self._palette = np.zeros((4, np.iinfo(self.dtype).max + 1), np.uint8)
            self._palette[:, list(colours)] = np.transpose(list(colours.values()))
            self.dtype, self.nodata = np.dtype(np.uint8), None
            self.roles = [*RGB, ALPHA][: 3 + any(colour[3] == 0 for colour in colours.values())]

    def read(self, indexes: Sequence[int], window: Window) -> np.ndarray:
        with self._handle() as file:
            if self._palette is None:
                planes = file.read([i + 1 for i in indexes], window=_ranges(window))
            else:
                planes = self._palette[list(indexes)].take(file.read(1, window=_ranges(window)), 1)
        return planes.transpose(1, 2, 0)

    def read_mask(self, window: Window) -> np.ndarray:
        with self._handle() as file:
            return file.read_masks(1, window=_ranges(window)) > 0

    def read_last_row(self) -> None:
        with self.streaming():
            self.read([0], Window(0, self.size[1] - 1, self.size[0], 1))

    @contextmanager
    def streaming(self) -> Iterator[None]:
        with _lock:
            _streams.append(_streams[0] if _streams else get_gdal_config(CACHE))
            set_gdal_config(CACHE, min(_streams[0], STREAMING_CACHE))
        try:
            yield
        finally:
            with _lock:
                before = _streams.pop()
                if not _streams:
                    set_gdal_config(CACHE, before)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _handle(self) -> Iterator[Any]:
        with self._turn:
            try:
                file = self._idle.pop()
            except IndexError:
                file = open_dataset(self.path, self.driver)
            try:
                with reading(self.path):
                    yield file
            finally:
                self._idle.append(file)


def _ranges(window: Window) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in window.slices)


def _roles_of(file: Any) -> list[str | None]:
    """Descriptions come first, since GDAL tags any 8-bit file's first bands as red, green, blue."""
    described, tagged = (
        [_ROLES.get(re.sub(r"[\W_]", "", name or "").lower()) for name in names]
        for names in (file.descriptions, (tag.name for tag in file.colorinterp))
    )
    if set(RGB) <= set(described):
        return [
            own or (tag if tag not in RGB else None)
            for own, tag in zip(described, tagged, strict=True)
        ]
    return [own if own == "infrared" else tag for own, tag in zip(described, tagged, strict=True)]
