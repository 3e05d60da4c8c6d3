"""Joins the boxes that several tiles give one object.

Two tiles can agree only on what both of them see, so boxes are compared within that part. That
serves an object that both see whole, one that a tile cuts, and one that is too large for either.
"""

import numpy as np

from rsfast.data.windows import areas, cores, meeting, shared_areas
from rsfast.inference.scenes.grid import Grid

# In the model's pixels from a tile's edge: a box nearer than the first is taken to be cut there,
# and one beyond the second to be seen with all its surroundings.
CUT, CLEAR = 6, 64
COPIES_AT_ONCE = 10_000
CREDIBLE = 0.3  # of an object's best score. A box with less has no say in its extent.
LEAST_IOU, LEAST_IOU_OF_PARTS = 0.5, 0.25  # the boxes around parts of a slanted object differ more


def merge_tiles(rows: np.ndarray, tiles: np.ndarray, grid: Grid) -> np.ndarray:
    """From and to (N, 6) x1, y1, x2, y2, score and class, in the grid's pixels."""
    boxes, windows = rows[:, :4], grid.boxes(tiles)
    is_seam = windows != [0, 0, *grid.size]
    room = np.where(is_seam, (boxes - windows) * [1, 1, -1, -1] * grid.zoom, np.inf)
    kept = ~_is_sliver(boxes, tiles, room < CUT, grid)
    rows, tiles, room, windows = rows[kept], tiles[kept], room[kept], windows[kept]
    objects = _group(*_agreeing(rows, tiles, (room < CUT).any(1), grid), tiles)

    scores = np.zeros(len(rows))
    np.maximum.at(scores, objects, rows[:, 4])
    kept = rows[:, 4] >= CREDIBLE * scores[objects]
    return _one_box_each(rows[kept], room[kept], windows[kept], objects[kept])


def _one_box_each(
    rows: np.ndarray, room: np.ndarray, windows: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """That of the tile that sees most around the object, continued where others see it go on.

    If every tile cuts it, the box around all its parts. The score is the best of any.
    """
    if not len(rows):
        return rows
    clearance = room.min(1, initial=CLEAR)
    order = np.lexsort((-rows[:, 4], -clearance * (clearance >= CUT), objects))
    starts = np.flatnonzero(np.diff(objects[order], prepend=-1))
    best, outward = order[starts], np.array([-1, -1, 1, 1])
    hull = np.maximum.reduceat(rows[order, :4] * outward, starts)
    goes_on = (room[best] < CLEAR) & (hull > windows[best] * outward)
    boxes = np.where(goes_on | (clearance[best, None] < CUT), hull * outward, rows[best, :4])
    return np.column_stack([boxes, np.maximum.reduceat(rows[order, 4], starts), rows[best, 5]])


def _is_sliver(boxes: np.ndarray, tiles: np.ndarray, is_cut: np.ndarray, grid: Grid) -> np.ndarray:
    """Whether the tile beyond a cut sees all that this one does of the object, and more."""
    found, margin = np.zeros(len(boxes), bool), CUT / grid.zoom
    places = np.divmod(tiles, len(grid.across.starts))[::-1]
    for i, ((starts, side), place) in enumerate(zip((grid.across, grid.down), places, strict=True)):
        found |= is_cut[:, i] & (boxes[:, i + 2] + margin < starts[place - 1] + side)
        found |= is_cut[:, i + 2] & (boxes[:, i] - margin > starts.take(place + 1, mode="clip"))
    return found


def _agreeing(
    rows: np.ndarray, tiles: np.ndarray, is_cut: np.ndarray, grid: Grid
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of boxes that may be one object's, the most alike and surest first."""
    left, across = grid.across.reaching(rows[:, 0], rows[:, 2])
    top, down = grid.down.reaching(rows[:, 1], rows[:, 3])
    # A copy of each box for each other tile that has part of it, clipped to that tile.
    counts = across * down
    own = np.arange(len(rows)).repeat(counts)
    row, column = np.divmod(np.arange(len(own)) - (counts.cumsum() - counts)[own], across[own])
    other = (top[own] + row) * len(grid.across.starts) + left[own] + column
    own, other = own[other != tiles[own]], other[other != tiles[own]]
    seams = np.minimum(other, tiles[own]) * len(grid) + np.maximum(other, tiles[own])
    order = np.argsort(seams, kind="stable")
    cuts = np.unique(np.searchsorted(seams[order], seams[order[COPIES_AT_ONCE::COPIES_AT_ONCE]]))
    found = []
    for part in np.split(order, cuts):  # whole seams at a time, to bound the memory
        members, seen = own[part], grid.boxes(other[part])
        clipped = rows[members, :4].clip(seen[:, [0, 1, 0, 1]], seen[:, [2, 3, 2, 3]])
        # Each seam and class gets a stretch of the plane to itself.
        ranks = np.unique(seams[part], return_inverse=True)[1]
        shifts = np.column_stack([ranks, rows[members, 5]] * 2) * (2 * max(grid.size))
        i, j, ious = _alike(clipped, shifts, is_cut[members], tiles[members] < other[part])
        found.append((members[i], members[j], ious))
    first, second, ious = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((second, first, -ious * np.sqrt(rows[first, 4] * rows[second, 4])))
    return first[order], second[order]


def _alike(
    boxes: np.ndarray, shifts: np.ndarray, is_cut: np.ndarray, is_first: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs from the two sides of a seam that overlap enough, and their IoUs."""
    apart = np.where(is_cut[:, None], boxes, cores(boxes)) + shifts
    first, second = np.flatnonzero(is_first), np.flatnonzero(~is_first)
    i, j = meeting(apart[first], apart[second])
    first, second, sizes = first[i], second[j], areas(boxes)
    shared = shared_areas(boxes[first], boxes[second])
    ious = shared / (sizes[first] + sizes[second] - shared).clip(1e-9)
    agree = ious > np.where(is_cut[first] & is_cut[second], LEAST_IOU_OF_PARTS, LEAST_IOU)
    return first[agree], second[agree], ious[agree]


def _group(firsts: np.ndarray, seconds: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Each box's object. One never has two boxes from a tile, so packed neighbours stay apart."""
    objects, tile_of = list(range(len(tiles))), tiles.tolist()
    members: dict[int, dict[int, int]] = {}  # of each object with several: the box from each tile
    for first, second in zip(firsts.tolist(), seconds.tolist(), strict=True):
        if (a := objects[first]) == (b := objects[second]):
            continue
        own, theirs = members.get(a) or {tile_of[a]: a}, members.get(b) or {tile_of[b]: b}
        if len(own) < len(theirs):
            a, b, own, theirs = b, a, theirs, own
        if own.keys().isdisjoint(theirs):
            own.update(theirs)
            members[a] = own
            members.pop(b, None)
            for box in theirs.values():
                objects[box] = a
    return np.array(objects, dtype=np.int64)
