import numpy as np
import pytest
import torch

from rsfast import ops
from rsfast.data import augment, batches, open_dataset, pool
from rsfast.data.augment import CANDIDATES, Source, plan_mosaics

CPU = torch.device("cpu")
COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)])


@pytest.mark.parametrize("seed", range(25))
def test_boxes_stay_on_their_objects(seed):
    """Each image holds one coloured block, whose pixels give the box independently."""
    rng, images, sources = np.random.default_rng(seed), np.zeros((4, 90, 128, 4), np.uint8), []
    for label, colour in enumerate(COLOURS):
        (x, y), (w, h) = rng.integers(10, 40, 2), rng.integers(20, 45, 2)
        images[label, y : y + h, x : x + w, :3] = colour
        sources.append(Source(label, (128, 90), np.array([[label, x, y, x + w, y + h]], float)))
    before = [source.rows.copy() for source in sources]
    plan = plan_mosaics(sources * (CANDIDATES // 2), 128, rng)
    patches, colours, _ = map(torch.from_numpy, plan)
    painted = ops.mosaic(torch.from_numpy(images).flatten(1, 2), patches, colours, (3, 128, 128))
    pixels = 255 * painted.permute(0, 2, 3, 1).numpy()
    strong = pixels - pixels.min(3, keepdims=True) > 40
    assert set(plan.targets[:, 0]) == {0, 1}
    for image, label, *box in plan.targets.tolist():
        pieces, centre = plan.patches[int(image), :, 3:7], np.reshape(box, (2, 2)).mean(0)
        (piece,) = pieces[((pieces[:, :2] < centre) & (centre < pieces[:, 2:])).all(1)].astype(int)
        own = strong[int(image), piece[1] : piece[3], piece[0] : piece[2]]
        found = np.argwhere((own == (COLOURS[int(label)] > 0)).all(2))[:, ::-1] + piece[:2]
        np.testing.assert_allclose(box, [*found.min(0), *found.max(0) + 1], atol=1.6)
    assert all(np.array_equal(a, b.rows) for a, b in zip(before, sources, strict=True))


def test_all_eight_orientations_occur():
    sources = [Source(0, (50, 30), np.zeros((0, 5)))] * 200
    patches = plan_mosaics(sources, 64, np.random.default_rng(0)).patches.reshape(200, 13)
    assert len(np.unique(np.sign(patches[:, [7, 8, 10, 11]]), axis=0)) == 8


def sources_with(rows, mosaics):
    return [Source(0, (640, 640), np.array(rows, float))] * (mosaics * CANDIDATES)


@pytest.mark.parametrize("side", [2, 30, 300, 640])
def test_pieces_fill_the_mosaic_and_never_overlap(side, monkeypatch):
    monkeypatch.setattr(augment, "SCALES", (1.2, 1.5))  # so that no source is too small
    plan = plan_mosaics(sources_with([[0, 0, 0, side, side]], 8), 640, np.random.default_rng(0))
    for pieces in plan.patches[:, :, 3:7].astype(int):
        cover = np.zeros((640, 640), int)
        for left, top, right, bottom in pieces:
            cover[top:bottom, left:right] += 1
        assert (cover == 1).all()
        assert (pieces[0, 2:] > pieces[0, :2]).all()


@pytest.mark.parametrize(("side", "least"), [(30, 25), (250, 2)])
def test_small_objects_come_by_the_dozen_and_large_ones_still_whole(side, least):
    rows = [[0, 200, 200, 200 + side, 200 + side]]
    plan = plan_mosaics(sources_with(rows, 30), 640, np.random.default_rng(0))
    sides = plan.targets[:, 4:] - plan.targets[:, 2:4]
    assert (sides.max(1) < 1.23 * sides.min(1)).sum() > 30 * least  # as square as a stretch leaves


def test_late_mosaics_are_mostly_of_a_few_wide_pieces():
    sources, rng = sources_with([[0, 200, 200, 230, 230]], 200), np.random.default_rng(0)
    for progress, share in ((0, 0), (0.5, 0.4), (1, 0.8)):
        patches = plan_mosaics(sources, 640, rng, progress).patches
        pieces = (patches[..., 5:7] > patches[..., 3:5]).all(2).sum(1)
        assert (pieces < 10).mean() == pytest.approx(share, abs=0.1)
    assert pieces.min() == 1


def test_a_rare_class_is_aimed_at_as_often_as_its_common_neighbours(monkeypatch):
    monkeypatch.setattr(augment, "AIMED_SHARE", 1)
    rows = [[1, 10, 10, 20, 20], *[[0, 600, 600, 610, 610]] * 9]
    plan = plan_mosaics(sources_with(rows, 30), 640, np.random.default_rng(0))
    assert (plan.targets[:, 1] == 1).sum() == pytest.approx(15 * CANDIDATES, rel=0.1)


def epochs(scenes, numbers, seed=0, batch=8, **options):
    source = batches.TrainingBatches(open_dataset(scenes).samples, 64, batch, seed, CPU, **options)
    return [pair for number in numbers for pair in source.epoch(number)]


def test_batches_depend_on_the_seed_and_the_epoch(scenes):
    first = epochs(scenes, [1])
    assert [images.shape for images, _ in first] == [(7, 3, 64, 64), (7, 3, 64, 64), (6, 3, 64, 64)]
    assert all(0 <= i.min() < i.max() <= 1 and t[:, 0].max() < len(i) for i, t in first)
    assert not torch.equal(first[0][0], epochs(scenes, [2])[0][0])
    assert not torch.equal(first[0][0], epochs(scenes, [1], seed=1)[0][0])
    torch.testing.assert_close(epochs(scenes, [0, 1])[3:], first, rtol=0, atol=0)


@pytest.mark.parametrize(("slots", "fewest", "most"), [(0, 52, 52), (11, 35, 47), (20, 20, 20)])
def test_the_cache_saves_decoding_and_changes_no_batch(scenes, monkeypatch, slots, fewest, most):
    """There are 20 images, and a window of 6, which each epoch first fills."""
    monkeypatch.setattr(batches, "WINDOW_BYTES", 0)
    monkeypatch.setattr(batches, "WINDOW_BATCHES", 2)
    expected, paths, read = epochs(scenes, [1, 2], batch=3), [], pool.read_resized
    monkeypatch.setattr(pool, "read_resized", lambda *given: (paths.append(given), read(*given))[1])
    found = epochs(scenes, [1, 2], batch=3, cache_bytes=slots * 64 * 64 * 4)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert fewest <= len(paths) <= most


@pytest.mark.parametrize("window", [6, 20])
def test_early_and_late_images_are_partners_equally_often(scenes, monkeypatch, window):
    monkeypatch.setattr(batches, "WINDOW_BYTES", window * 64 * 64 * 4)
    monkeypatch.setattr(batches, "WINDOW_BATCHES", 1)
    slots = []

    def noted(sources, *rest):
        slots.extend(source.slot for source in sources)
        return plan_mosaics(sources, *rest)

    monkeypatch.setattr(batches, "plan_mosaics", noted)
    epochs(scenes, range(30), batch=2)
    uses = [np.bincount(epoch, minlength=20) for epoch in np.reshape(slots, (30, -1))]
    orders = [np.random.default_rng([0, number]).permutation(20) for number in range(30)]
    by_place = np.take_along_axis(np.array(uses), np.array(orders), axis=1)
    assert by_place.min() >= 1
    np.testing.assert_allclose(by_place.reshape(30, 10, 2).mean((0, 2)), CANDIDATES, rtol=0.175)
