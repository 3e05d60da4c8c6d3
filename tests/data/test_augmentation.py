import numpy as np
import pytest
import torch

from rsfast import ops
from rsfast.data import batches, open_dataset, pool
from rsfast.data.augment import Source, plan_mosaics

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
    patches, colours, targets = map(torch.from_numpy, plan_mosaics(sources * 3, 128, rng))
    painted = ops.mosaic(torch.from_numpy(images).flatten(1, 2), patches, colours, (3, 128, 128))
    pixels = 255 * painted.permute(0, 2, 3, 1).numpy()
    strong = pixels - pixels.min(3, keepdims=True) > 40
    assert len(targets)
    for image, label, *box in targets.tolist():
        ys, xs = np.nonzero((strong[int(image)] == (COLOURS[int(label)] > 0)).all(2))
        np.testing.assert_allclose(box, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.6)
    assert all(np.array_equal(a, b.rows) for a, b in zip(before, sources, strict=True))


def test_all_eight_orientations_occur():
    sources = [Source(0, (50, 30), np.zeros((0, 5)))] * 200
    patches = plan_mosaics(sources, 64, np.random.default_rng(0)).patches.reshape(200, 13)
    assert len(np.unique(np.sign(patches[:, [7, 8, 10, 11]]), axis=0)) == 8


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
    uses = [np.bincount(epoch, minlength=20) for epoch in np.reshape(slots, (30, 80))]
    orders = [np.random.default_rng([0, number]).permutation(20) for number in range(30)]
    by_place = np.take_along_axis(np.array(uses), np.array(orders), axis=1)
    assert by_place.min() >= 1
    np.testing.assert_allclose(by_place.reshape(30, 10, 2).mean((0, 2)), 4, atol=0.7)
