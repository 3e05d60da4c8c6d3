import numpy as np
import pytest
import torch
from PIL import Image

from rsfast.data import batches, open_dataset
from rsfast.data.augment import augment


@pytest.mark.parametrize("seed", range(25))
def test_boxes_stay_on_their_objects(seed):
    """Each image holds one coloured block, whose pixels give the box independently."""
    rng, four = np.random.default_rng(seed), []
    colours = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)])
    for label, colour in enumerate(colours):
        (x, y), (w, h) = rng.integers(10, 40, 2), rng.integers(20, 45, 2)
        pixels = np.zeros((90, 128, 3), np.uint8)
        pixels[y : y + h, x : x + w] = colour
        four.append((Image.fromarray(pixels), np.array([[label, x, y, x + w, y + h]], float)))
    before = [rows.copy() for _, rows in four]
    image, rows = augment(four, 128, rng)
    pixels = np.asarray(image, int)
    strong = pixels - pixels.min(2, keepdims=True) > 40
    assert image.size == (128, 128)
    for label, *box in rows:
        ys, xs = np.nonzero((strong == (colours[int(label)] > 0)).all(2))
        np.testing.assert_allclose(box, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.6)
    assert all(np.array_equal(a, rows) for a, (_, rows) in zip(before, four, strict=True))


def test_batches_depend_on_the_seed_and_epoch_but_not_on_the_cache(scenes, monkeypatch):
    def epoch(seed, number):
        source = batches.TrainingBatches(
            open_dataset(scenes).samples, 64, 8, seed, torch.device("cpu")
        )
        return list(source.epoch(number))

    first = epoch(0, 1)
    assert [images.shape for images, _ in first] == [(7, 3, 64, 64), (7, 3, 64, 64), (6, 3, 64, 64)]
    assert all(0 <= i.min() < i.max() <= 1 and t[:, 0].max() < len(i) for i, t in first)
    assert not torch.equal(first[0][0], epoch(0, 2)[0][0])
    assert not torch.equal(first[0][0], epoch(1, 1)[0][0])
    monkeypatch.setattr(batches, "CACHE_BYTES", 0)
    torch.testing.assert_close(epoch(0, 1), first, rtol=0, atol=0)
