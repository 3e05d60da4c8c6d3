"""Rectangles of pixels, and which boxes meet."""

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """Of rows, then of columns."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def within(self, outer: "Window") -> "Window":
        """From `outer`'s coordinates to those that `outer` itself has."""
        return self._replace(left=self.left + outer.left, top=self.top + outer.top)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def shared_areas(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of (..., 4) boxes, pair by pair."""
    width, height = (
        np.minimum(boxes[..., i + 2], others[..., i + 2])
        - np.maximum(boxes[..., i], others[..., i])
        for i in (0, 1)
    )
    return width.clip(0) * height.clip(0)


def cores(boxes: np.ndarray) -> np.ndarray:
    """The middle halves. Those of two boxes meet wherever their IoU is 0.5 or more."""
    return 0.75 * boxes + 0.25 * boxes[:, [2, 3, 0, 1]]


def meeting(boxes: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of every pair that touches or overlaps, in near-linear time."""
    import shapely  # which is slow to import, and only scenes need

    own, theirs = shapely.STRtree(shapely.box(*others.T)).query(shapely.box(*boxes.T))
    return own, theirs
