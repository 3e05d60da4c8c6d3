"""Where a scene's tiles lie."""

import math
from typing import NamedTuple

import numpy as np

from rsfast.data.resizing import scaled_size
from rsfast.data.windows import Window
from rsfast.framing import Framing


class Axis(NamedTuple):
    starts: np.ndarray  # of the tiles. The last ends at the scene's edge.
    side: int

    @classmethod
    def covering(cls, length: int, side: int, overlap: float) -> "Axis":
        side, step = min(side, length), max(1, round(side * (1 - overlap)))
        return cls(np.append(np.arange(0, length - side, step), length - side), side)

    def reaching(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first tile that has part of each span, and how many do."""
        first = np.searchsorted(self.starts + self.side, low, side="right")
        return first, (np.searchsorted(self.starts, high) - first).clip(0)


class Grid:
    """In the pixels of the scene as it is read, each of which is `reduction` of its own a side.

    Tiles are numbered row by row.
    """

    def __init__(self, size: tuple[int, int], framing: Framing, overlap: float) -> None:
        self.reduction = max(1, math.floor(1 / framing.scale + 1e-9))
        self.size = tuple(-(-side // self.reduction) for side in size)
        side = max(1, round(framing.imgsz / (framing.scale * self.reduction)))
        self.zoom = framing.imgsz / side
        self.across, self.down = (Axis.covering(length, side, overlap) for length in self.size)
        self.scaled_tile = scaled_size((self.across.side, self.down.side), self.zoom)

    def __len__(self) -> int:
        return len(self.across.starts) * len(self.down.starts)

    def window(self, tile: int) -> Window:
        left, top = self.boxes(np.array([tile]))[0, :2].tolist()
        return Window(left, top, self.across.side, self.down.side)

    def boxes(self, tiles: np.ndarray) -> np.ndarray:
        """(N, 4) x1, y1, x2, y2."""
        rows, columns = np.divmod(tiles, len(self.across.starts))
        left, top = self.across.starts[columns], self.down.starts[rows]
        return np.column_stack([left, top, left + self.across.side, top + self.down.side])
