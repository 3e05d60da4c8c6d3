"""Plans training images, for ops.mosaic to paint, and moves their boxes to match.

Each is a mosaic of pieces of other images. A piece has a random scale and any of the eight flips
and quarter turns, and is cut to hold one object with some ground around it. Overhead images are
mostly bare ground, so a step then sees several times the objects that whole images would show.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from rsfast.data.dataset import LEAST_VISIBLE

SCALES, BRIGHTNESS, SATURATION = (0.6, 1.5), (0.7, 1.3), (0.5, 1.5)
STRETCHES = (0.9, 1.1)  # of each axis alone
MARGIN = 0.1  # of the mosaic's side: how much wider a piece is than its object
# A model that sees only dense mosaics misses plain objects in whole images. So as a run goes on, up
# to this share of the mosaics get wide margins, which leave a few pieces or one.
WIDE_SHARE, WIDE_MARGINS = 0.8, (0.3, 1.2)
CANDIDATES = 40  # for a mosaic. It takes as many as fill it.
AIMED_SHARE = 0.8  # of the pieces. The others lie anywhere, so that all the ground is learned.


class Source(NamedTuple):
    """A decoded image in a pool."""

    slot: int
    size: tuple[int, int]  # width, height
    rows: np.ndarray  # (N, 5) class, x1, y1, x2, y2


class Plan(NamedTuple):
    patches: np.ndarray  # (B, CANDIDATES, 13), as ops.mosaic takes them
    colours: np.ndarray  # (B, 2)
    targets: np.ndarray  # (T, 6), as a model takes them


def plan_mosaics(
    sources: Sequence[Source], size: int, rng: np.random.Generator, progress: float = 0
) -> Plan:
    """Each run of CANDIDATES sources makes one square image, which always shows the first.

    `progress` is the share of the run that is done. Arrays are (source, x or y) unless noted.
    """
    count, images = len(sources), len(sources) // CANDIDATES
    upright = np.array([source.size for source in sources])
    mirrored, swapped = rng.random((count, 2)) < 0.5, rng.random((count, 1)) < 0.5
    turned = np.where(swapped, upright[:, ::-1], upright)
    factors = rng.uniform(*SCALES, (count, 1)) * rng.uniform(*STRETCHES, (count, 2))
    scaled = np.maximum(1, np.round(turned * factors)).astype(int)
    zoom = np.where(mirrored, -scaled, scaled) / turned

    def placed(boxes: np.ndarray, own: np.ndarray) -> np.ndarray:
        """(box, corner, x or y) in the turned and scaled sources."""
        corners = boxes.reshape(-1, 2, 2)
        corners = np.where(swapped[own, None], corners[..., ::-1], corners)
        return np.sort((mirrored * scaled)[own, None] + zoom[own, None] * corners, axis=1)

    rows = np.concatenate([source.rows for source in sources])
    own = np.arange(count).repeat([len(source.rows) for source in sources])
    chosen, aim = _one_of_each_source(own, rows[:, 0].astype(int), rng), np.zeros((count, 2, 2))
    aim[own[chosen]] = placed(rows[chosen, 1:], own[chosen])
    is_wide = rng.random(images) < WIDE_SHARE * progress
    margins = np.where(is_wide, rng.uniform(*WIDE_MARGINS, images), MARGIN).repeat(CANDIDATES)
    sides = ((aim[:, 1] - aim[:, 0]).max(1) + margins * size)[:, None]
    low, extent = _laid_out(np.minimum(sides, scaled).prod(1).reshape(images, -1), size, rng)
    extent = np.minimum(extent, scaled)

    # The object lies anywhere in its piece, or the piece anywhere in a longer object.
    along = rng.random((count, 2))
    start = (
        (along * aim[:, 0] + (1 - along) * (aim[:, 1] - extent)).round().clip(0, scaled - extent)
    )
    is_aimed = aim.any((1, 2)) & (rng.random(count) < AIMED_SHARE)
    shift = low - np.where(is_aimed[:, None], start, rng.integers(scaled - extent + 1))

    # Along each of the output's axes, output = origin + zoom x source.
    origin = shift + mirrored * scaled
    inverse = np.concatenate([np.eye(2) / zoom[:, None], -(origin / zoom)[:, :, None]], axis=2)
    inverse = np.where(swapped[:, None], inverse[:, ::-1], inverse)  # (source, 2, 3)
    slots = np.array([[source.slot] for source in sources])
    patches = np.hstack([slots, upright, low, low + extent, inverse.reshape(count, 6)])
    colours = np.column_stack([rng.uniform(*limits, images) for limits in (BRIGHTNESS, SATURATION)])

    is_shown = extent.all(1)[own]
    rows, own = rows[is_shown], own[is_shown]
    whole = shift[own, None] + placed(rows[:, 1:], own)
    visible = whole.clip(low[own, None], (low + extent)[own, None])
    seen, full = (np.diff(boxes, axis=1).prod((1, 2)) for boxes in (visible, whole))
    targets = np.column_stack([own // CANDIDATES, rows[:, 0], visible.reshape(-1, 4)])
    patches = patches.reshape(images, CANDIDATES, -1)
    return Plan(patches, colours, targets[seen >= LEAST_VISIBLE * full])


def _one_of_each_source(
    own: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Row numbers. Within a source each class is as likely, which helps the rare ones."""
    _, kind, counts = np.unique(own << 32 | labels, return_inverse=True, return_counts=True)
    waits = rng.exponential(counts[kind])
    firsts = np.flatnonzero(np.diff(own, prepend=-1))
    return np.lexsort((waits, own))[firsts]


def _laid_out(areas: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """From (image, candidate) areas, each piece's corner and extent, which is 0 if it is unused.

    The square is cut across its longer side, again and again, between halves of the pieces' area.
    """
    rectangles = np.zeros((*areas.shape, 4), int)
    taken = np.maximum(1, (areas.cumsum(1) - areas / 2 < size**2).sum(1))
    coins = iter((rng.random(areas.size) < 0.5).tolist())
    for found, own, count in zip(rectangles, areas.tolist(), taken.tolist(), strict=True):
        waiting = [(sorted(range(count), key=own.__getitem__), [0, 0, size, size])]
        while waiting:
            pieces, box = waiting.pop()
            if len(pieces) == 1:
                found[pieces[0]] = box
                continue
            pieces = pieces[::-1] if next(coins) else pieces
            sums = list(accumulate(own[piece] for piece in pieces))
            last = min(range(len(pieces) - 1), key=lambda i: abs(2 * sums[i] - sums[-1]))
            axis, before, after = int(box[3] - box[1] > box[2] - box[0]), box.copy(), box.copy()
            length = round((box[axis + 2] - box[axis]) * sums[last] / sums[-1])
            before[axis + 2] = after[axis] = box[axis] + length
            waiting += [(pieces[: last + 1], before), (pieces[last + 1 :], after)]
    low, high = np.hsplit(rectangles.reshape(-1, 4), 2)
    return low, high - low
