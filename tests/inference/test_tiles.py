"""Every object in a scene gets one box, wherever the seams fall."""

import numpy as np
import pytest
import torch

from rsfast.data.rasters import Raster
from rsfast.framing import Framing
from rsfast.inference.scenes import Grid, merge_tiles, read_tiles, reading
from tests.data.helpers import write_raster
from tests.inference.helpers import Colours, painted

# Tiles of 200 px start at 0, 160, 320 ...
OBJECTS = {
    "on a seam": [
        (150, 20, 210, 50),
        (190, 70, 215, 90),
        (140, 100, 165, 120),
        (170, 130, 190, 150),
    ],
    "on a corner of four": [(150, 150, 210, 210), (325, 325, 355, 355)],
    "ending at a tile's edge": [(170, 20, 200, 50), (160, 60, 230, 90), (100, 100, 200, 130)],
    "larger than the overlap": [(100, 20, 290, 60), (20, 90, 60, 380)],
    "larger than a tile": [(90, 70, 560, 430)],
    "at the scene's edges": [(0, 0, 9, 9), (590, 0, 610, 470), (150, 460, 220, 470)],
    "packed": [(x, y, x + 11, y + 7) for x in range(130, 380, 11) for y in range(140, 230, 7)],
    "long and packed": [(100, y, 420, y + 6) for y in range(130, 230, 6)],
}


@pytest.mark.parametrize("case", OBJECTS)
def test_one_box_each(case):
    found = Colours().predict(painted(OBJECTS[case], (610, 470)))
    assert found.boxes.tolist() == list(map(list, OBJECTS[case]))


@pytest.mark.parametrize("seed", range(12))
def test_random_scenes(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(30, 900, 2)
    xs, ys = (np.unique([0, side, *rng.integers(side, size=rng.integers(1, 25))]) for side in size)
    cells = [
        (xs[i], ys[j], xs[i + 1], ys[j + 1]) for i in range(len(xs) - 1) for j in range(len(ys) - 1)
    ]
    boxes = [list(box) for box in cells if rng.random() < 0.7]
    found = Colours(names=("a", "b")).predict(
        painted(boxes, size), overlap=rng.choice([0.1, 0.2, 0.6])
    )
    assert found.boxes.tolist() == boxes


def test_tiles_that_disagree_a_little_still_give_one_box():
    """70,000 objects, out to coordinates near 100,000."""
    rng, grid = np.random.default_rng(0), Grid((100_000, 6_000), Framing.usual(640), 0.2)
    corners = np.stack(np.meshgrid(np.arange(1000) * 100, np.arange(70) * 85), -1).reshape(-1, 2)
    corners = corners + rng.uniform(0, 15, corners.shape)
    truth = np.hstack([corners, corners + rng.uniform(20, 60, corners.shape)])
    (left, across), (top, down) = (
        grid.across.reaching(*truth.T[::2]),
        grid.down.reaching(*truth.T[1::2]),
    )
    views = [(np.flatnonzero((i < across) & (j < down)), i, j) for i in range(3) for j in range(3)]
    owners = np.concatenate([own for own, _, _ in views])
    tiles = np.concatenate(
        [(top[own] + j) * len(grid.across.starts) + left[own] + i for own, i, j in views]
    )
    seen = grid.boxes(tiles)
    boxes = (truth[owners] + rng.uniform(-1, 1, (len(owners), 4))).clip(
        seen[:, [0, 1, 0, 1]], seen[:, [2, 3, 2, 3]]
    )
    merged = merge_tiles(np.column_stack([boxes, 1 - owners / 1e5, 0 * owners]), tiles, grid)
    assert len(merged) == 70_000 < 0.7 * len(owners)
    assert np.abs(merged[np.argsort(-merged[:, 4]), :4] - truth).max() <= 1


@pytest.mark.parametrize("scale", [1, 0.3])
@pytest.mark.parametrize(
    "options", [{}, {"tiled": True, "blockxsize": 48, "blockysize": 80}, {"driver": "PNG"}]
)
def test_tiles_cover_every_pixel_and_each_is_read_about_once(tmp_path, monkeypatch, scale, options):
    monkeypatch.setattr(reading, "BYTES_A_ROW_OF_TILES", {"tiled": 70_000, "striped": 10**6})
    pixels = np.random.default_rng(0).integers(65536, size=(530, 777, 3), dtype=np.uint16)
    raster = Raster(write_raster(tmp_path / "a.tif", pixels, **options))
    grid, areas, read = Grid(raster.size, Framing(64, scale, 0), 0.2), [], raster.source.read
    whole = raster.read(reduction=grid.reduction)
    monkeypatch.setattr(
        raster.source, "read", lambda i, w: (areas.append(w.width * w.height), read(i, w))[1]
    )
    covered, numbers = np.zeros(whole.shape[:2], bool), []
    for number, parts in read_tiles(raster, grid):
        assert np.array_equal(np.concatenate(parts), whole[grid.window(number).slices])
        covered[grid.window(number).slices] = True
        numbers.append(number)
    assert covered.all()
    assert sorted(numbers) == list(range(len(grid)))
    assert sum(areas) <= 530 * 777 * (1.1 if options.get("tiled") else 1)


@pytest.mark.parametrize("nodata", [0, 255])
def test_empty_tiles_are_skipped_and_progress_counts_them(tmp_path, nodata):
    pixels, detector, counts = np.full((1000, 1000, 3), nodata, np.uint8), Colours(), []
    pixels[:100, :100] = painted([(10, 20, 30, 40)], (100, 100))
    path = write_raster(tmp_path / "a.tif", pixels, nodata=nodata)
    found = detector.predict(path, progress=lambda *pair: counts.append(pair))
    assert [10, 20, 30, 40] in found.boxes.tolist()
    assert (len(detector.tiles), counts) == (1, [(done, 36) for done in range(1, 37)])
    blank = detector.predict(np.zeros((300, 500), np.float32))
    assert (blank.boxes.shape, blank.labels.dtype) == ((0, 4), torch.int64)


@pytest.mark.parametrize(
    "options",
    [
        {"conf": 2},
        {"iou": -1},
        {"scale": 0},
        {"scale": "big"},
        {"overlap": 1},
        {"bands": "1,2"},
        {"value_range": (3, 3)},
    ],
    ids=str,
)
def test_bad_options_are_refused_before_any_work(options):
    with pytest.raises(ValueError, match=next(iter(options)).removeprefix("value_")):
        Colours().predict("no such file", **options)


def test_a_gpus_groups_keep_the_tiles_in_order():
    (detector := Colours(imgsz=50)).device = torch.device("cuda")
    pixels = painted(boxes := OBJECTS["packed"], (610, 470))
    pixels[:100] = 0
    assert detector.predict(pixels).boxes.tolist() == list(map(list, boxes))
