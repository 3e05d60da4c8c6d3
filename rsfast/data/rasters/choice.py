"""Which of a source's bands a model reads, and which of their pixels count."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from rsfast.bands import ALL, RGB, Bands, number_of
from rsfast.data.rasters.source import ALPHA, Source
from rsfast.data.windows import Window

SPOTS, SPOT_SIDE = 16, 64  # a large source is sampled in a grid of this many squares a side
ENOUGH_PIXELS = 1000


class Choice:
    def __init__(self, source: Source, bands: Bands) -> None:
        self.source = source
        names = [f"band {i + 1}" for i in range(len(source.roles))] if bands == ALL else bands
        self.indexes = [self._index_of(name, alone=len(names) == 1) for name in names]
        self.alpha = self._alpha()

    @property
    def may_be_empty(self) -> bool:
        source = self.source
        return source.has_mask or source.nodata is not None or self.alpha is not None

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """The values, and where they are shown if a mask or an alpha band hides any."""
        shown = self.source.read_mask(window) if self.source.has_mask else None
        if self.alpha is None:
            values = self.source.read(self.indexes, window)
        else:
            both = self.source.read([*self.indexes, self.alpha], window)
            values, opaque = both[..., : len(self.indexes)], both[..., len(self.indexes)] != 0
            shown = opaque if shown is None else shown & opaque
        return values, None if shown is None or shown.all() else shown

    @cached_property
    def sample(self) -> np.ndarray:
        """(pixels, bands) from all over the source, without the empty ones."""
        width, height = self.source.size
        with self.source.streaming():
            step = 1 + (width * height > (SPOTS * SPOT_SIDE) ** 2 // 4)
            found = [self._valid_pixels(window, step) for window in self._spots()]
            if sum(map(len, found)) < ENOUGH_PIXELS and step > 1:  # any data lies between those
                parts = (self._valid_pixels(window, 1) for window in self._strips())
                found = [part[:: 1 + len(part) // ENOUGH_PIXELS].copy() for part in parts]
        return np.concatenate(found)

    def _valid_pixels(self, window: Window, step: int) -> np.ndarray:
        """A pixel is empty where every band is. Zero counts too: it fills many untagged borders."""
        values, shown = self.read(window)
        values = values[::step, ::step, : len(self.indexes)]
        is_value = np.isfinite(values) & (values != 0)
        if self.source.nodata is not None:
            is_value &= values != self.source.nodata
        return values[is_value.any(2) & (True if shown is None else shown[::step, ::step])]

    def _spots(self) -> Iterator[Window]:
        width, height = self.source.size
        if width * height <= 2 * (SPOTS * SPOT_SIDE) ** 2:
            yield Window(0, 0, width, height)
            return
        across, down = (min(SPOT_SIDE, -(-side // SPOTS)) for side in (width, height))
        for top in np.linspace(0, height - down, SPOTS, dtype=int).tolist():
            for left in np.linspace(0, width - across, SPOTS, dtype=int).tolist():
                yield Window(left, top, across, down)

    def _strips(self) -> Iterator[Window]:
        (width, height), (across, down) = self.source.size, self.source.block
        across, down = min(width, across * -(-4096 // across)), min(max(down, 16), 1024)
        for top in range(0, height, down):
            for left in range(0, width, across):
                yield Window(left, top, min(across, width - left), min(down, height - top))

    def _sample_of(self, indexes: Sequence[int]) -> np.ndarray:
        with self.source.streaming():
            parts = [
                self.source.read(indexes, window)[..., : len(indexes)] for window in self._spots()
            ]
        return np.concatenate([part.reshape(-1, len(indexes)) for part in parts])

    def _alpha(self) -> int | None:
        """GDAL tags any fourth band as alpha. A true one is mostly either clear or opaque."""
        roles = self.source.roles
        if ALPHA not in roles or (index := roles.index(ALPHA)) in self.indexes:
            return None
        values = self._sample_of([index])
        opaque = max(np.count_nonzero(values == top) for top in (1, 255, 65535))
        return index if 2 * opaque > np.count_nonzero(values) else None

    def _index_of(self, band: str, alone: bool) -> int:
        roles, name = self.source.roles, self.source.name
        count = len(roles)
        if (number := number_of(band)) is not None:
            if not 0 < number <= count:
                raise ValueError(f"{name} has {count} band{'s' * (count > 1)}, and so no {band}.")
            return number - 1
        if band in RGB:
            if set(RGB) <= set(roles):
                return roles.index(band)
            unnamed = count - roles.count(ALPHA)
            if unnamed not in (1, 3):
                _warn_of_guess(
                    unnamed, "the first as grey" if count < 3 else "1,2,3 as red, green and blue"
                )
            return RGB.index(band) if count >= 3 else 0
        if band != "infrared":
            raise ValueError(
                f"rsfast knows no band {band!r}. Give the file's numbers with --bands."
            )
        if band in roles:
            return roles.index(band)
        if alone and (count < 3 or (count < 5 and not np.ptp(self._sample_of([0, 1, 2]), 1).any())):
            return 0
        if count < 4:
            needs = "a grey image or a fourth band" if alone else "4 bands"
            raise ValueError(f"{name} has no infrared for the model, which needs {needs}.")
        if count > 4:
            _warn_of_guess(count, "4 as infrared")
        return 3


def _warn_of_guess(count: int, guess: str) -> None:
    """Without the file's name, so that a folder of such files warns once."""
    message = f"An image does not say what its {count} bands are. Taking {guess}; --bands chooses."
    warnings.warn(message, stacklevel=1)
