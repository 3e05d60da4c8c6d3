"""Images that are too large for one pass: their tiles, and one box for each object."""

from rsfast.inference.scenes.grid import Grid
from rsfast.inference.scenes.reading import read_tiles
from rsfast.inference.scenes.seams import merge_tiles

__all__ = ["Grid", "merge_tiles", "read_tiles"]
