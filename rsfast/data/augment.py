"""Plans training images, for ops.mosaic to paint, and moves their boxes to match.

Each is a mosaic of four images. Every one of those has a random scale, any of the eight flips and
quarter turns, and shows a random window.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rsfast.data.dataset import LEAST_VISIBLE

SCALES, BRIGHTNESS, SATURATION = (0.6, 1.5), (0.7, 1.3), (0.5, 1.5)
QUARTERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], dtype=bool)  # right of, and below, a point


class Source(NamedTuple):
    """A decoded image in a pool."""

    slot: int
    size: tuple[int, int]  # width, height
    rows: np.ndarray  # (N, 5) class, x1, y1, x2, y2


class Plan(NamedTuple):
    patches: np.ndarray  # (B, 4, 13), as ops.mosaic takes them
    colours: np.ndarray  # (B, 2)
    targets: np.ndarray  # (T, 6), as a model takes them


def plan_mosaics(sources: Sequence[Source], size: int, rng: np.random.Generator) -> Plan:
    """Each run of four sources makes one square image. Arrays are (source, x or y) unless noted."""
    count, images = len(sources), len(sources) // 4
    upright = np.array([source.size for source in sources])
    mirrored, swapped = rng.random((count, 2)) < 0.5, rng.random((count, 1)) < 0.5
    turned = np.where(swapped, upright[:, ::-1], upright)
    scaled = np.maximum(1, np.round(turned * rng.uniform(*SCALES, (count, 1)))).astype(int)

    point = rng.integers(size // 4, 3 * size // 4 + 1, (images, 2)).repeat(4, axis=0)
    after = np.tile(QUARTERS, (images, 1))
    extent = np.minimum(scaled, np.where(after, size - point, point))
    low = np.where(after, point, point - extent)
    # Along each of the output's axes, output = origin + zoom x source.
    origin = low - rng.integers(scaled - extent + 1) + mirrored * scaled
    zoom = np.where(mirrored, -scaled, scaled) / turned

    inverse = np.concatenate([np.eye(2) / zoom[:, None], -(origin / zoom)[:, :, None]], axis=2)
    inverse = np.where(swapped[:, None], inverse[:, ::-1], inverse)  # (source, 2, 3)
    slots = np.array([[source.slot] for source in sources])
    patches = np.hstack([slots, upright, low, low + extent, inverse.reshape(count, 6)])
    colours = np.column_stack([rng.uniform(*limits, images) for limits in (BRIGHTNESS, SATURATION)])

    rows = np.concatenate([source.rows for source in sources])
    own = np.arange(count).repeat([len(source.rows) for source in sources])[:, None]
    corners = rows[:, 1:].reshape(-1, 2, 2)  # (box, corner, x or y)
    whole = origin[own] + zoom[own] * np.where(swapped[own], corners[..., ::-1], corners)
    whole = np.stack(
        [np.minimum(whole[:, 0], whole[:, 1]), np.maximum(whole[:, 0], whole[:, 1])], 1
    )
    visible = whole.clip(low[own], (low + extent)[own])
    seen, full = (np.diff(boxes, axis=1).prod((1, 2)) for boxes in (visible, whole))
    targets = np.hstack([own // 4, rows[:, :1], visible.reshape(-1, 4)])
    return Plan(patches.reshape(images, 4, -1), colours, targets[seen >= LEAST_VISIBLE * full])
