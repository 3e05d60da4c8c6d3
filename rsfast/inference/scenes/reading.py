"""Reads a scene in strips, so that each block of the file is decoded once and soon forgotten."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
import torch

from rsfast.data.rasters import Raster
from rsfast.data.windows import Window
from rsfast.data.workers import map_ahead
from rsfast.inference.scenes.grid import Grid

# A scene is read in panels from left to right, each from top to bottom. A file of strips has to
# be decoded once for each panel, so it gets the wider ones.
BYTES_A_ROW_OF_TILES = {"tiled": 24 << 20, "striped": 160 << 20}
STRIP_ROWS, BYTES_AHEAD, MOST_READERS = (64, 1024), 32 << 20, 4


def read_tiles(raster: Raster, grid: Grid) -> Generator[tuple[int, list[np.ndarray]]]:
    """Each tile's number and its pixels, in parts that lie one below another."""
    across, is_striped = grid.across, raster.source.block[0] >= raster.source.size[0]
    budget = BYTES_A_ROW_OF_TILES["striped" if is_striped else "tiled"]
    widest, first = budget // (grid.down.side * raster.bands), 0
    with raster.source.streaming():
        while first < len(across.starts):
            fitting = np.searchsorted(
                across.starts, across.starts[first] + widest - across.side, "right"
            )
            columns = range(first, first := max(first + 1, int(fitting)))
            yield from _read_panel(raster, grid, columns)


def _read_panel(
    raster: Raster, grid: Grid, columns: range
) -> Iterator[tuple[int, list[np.ndarray]]]:
    left, side = int(grid.across.starts[columns[0]]), grid.down.side
    width = int(grid.across.starts[columns[-1]]) + grid.across.side - left
    held: deque[tuple[int, np.ndarray]] = deque()  # strips, each with its first row
    with closing(_read_strips(raster, grid, left, width)) as strips:
        for row, top in enumerate(grid.down.starts.tolist()):
            while held and held[0][0] + len(held[0][1]) <= top:
                held.popleft()
            while not held or held[-1][0] + len(held[-1][1]) < top + side:
                held.append(next(strips))
            for column in columns:
                start = int(grid.across.starts[column]) - left
                yield (
                    row * len(grid.across.starts) + column,
                    [
                        strip[max(0, top - y) : top + side - y, start : start + grid.across.side]
                        for y, strip in held
                    ],
                )


def _read_strips(
    raster: Raster, grid: Grid, left: int, width: int
) -> Generator[tuple[int, np.ndarray]]:
    factor, source = grid.reduction, raster.source
    rows = min(source.block[1] * -(-STRIP_ROWS[0] // source.block[1]), STRIP_ROWS[1])

    def read(top: int) -> tuple[int, np.ndarray]:
        x, y = left * factor, top * factor
        size = min(width * factor, raster.size[0] - x), min(rows * factor, raster.size[1] - y)
        return top, raster.read(Window(x, y, *size), factor)

    readers = 1 if source.is_sequential else min(MOST_READERS, max(1, torch.get_num_threads() // 4))
    ahead = max(1, BYTES_AHEAD // (rows * width * raster.bands))
    return map_ahead(read, range(0, grid.size[1], rows), readers, ahead)
