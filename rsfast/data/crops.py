"""Training on scenes: which images are scenes, and the random crops that an epoch takes of them."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import median
from typing import NamedTuple

import numpy as np

from rsfast.data.dataset import Sample, box_sides
from rsfast.data.images import MOST_PIXELS_AT_ONCE
from rsfast.data.rasters import Raster
from rsfast.data.windows import Window
from rsfast.framing import FIT, SCALES, Framing, Scale, scale_named

LEAST_FITTED_BOX = 3  # pixels, of the median one. Below that, fitting would leave nothing to learn.
SMALL_SCENE = 1280  # up to which an image is more likely an enlargement than a wider view
CROPS_A_VISIT = 16  # in a row from one scene, whose decoded blocks then serve several
MOST_OPEN_SCENES = 128


def framing_for(samples: Sequence[Sample], imgsz: int, scale: Scale, *, on_map: bool) -> Framing:
    """For training on these samples. Those whose labels are `on_map` are scenes at any size."""
    usual, sides = Framing.usual(imgsz), [max(sample.size) for sample in samples]
    if isinstance(scale := scale_named(scale), float):
        return usual.at(scale)
    if scale != FIT:
        pixels = [math.prod(sample.size) for sample in samples]
        in_scenes = sum(n for n, side in zip(pixels, sides, strict=True) if side > usual.fits_up_to)
        boxes = np.concatenate(
            [box_sides([s]) * imgsz / n for s, n in zip(samples, sides, strict=True)]
        )
        vanish = len(boxes) and np.median(boxes) < LEAST_FITTED_BOX and median(sides) > 2 * imgsz
        if on_map or vanish or 2 * in_scenes >= sum(pixels):
            return usual.at(1.0)
        samples = [sample for sample in samples if not usual.is_scene(sample.size)]
        sides = [max(sample.size) for sample in samples]
    # A scene is then taken at the scale that the mean object is resized by.
    weights = [len(sample.labels) + 1e-9 for sample in samples]
    zoom = np.clip(imgsz / np.exp(np.average(np.log(sides), weights=weights)), *SCALES)
    longest = max(2 * median(sides), min(4 * median(sides), SMALL_SCENE), *sides)
    return Framing(imgsz, float(f"{zoom:.3g}"), longest)


class Crop(NamedTuple):
    sample: Sample
    window: Window  # within the sample


class Cells:
    """A scene in squares of a crop's size. Epochs take those with objects, and as many more."""

    def __init__(self, sample: Sample, side: int) -> None:
        self.sample, self.size = sample, np.minimum(side, sample.size)
        self.across, self.down = (-(-length // side) for length in sample.size)
        self.centres = (sample.boxes[:, :2] + sample.boxes[:, 2:]) / 2
        cells = (self.centres // side).astype(np.int64) @ [1, self.across]
        self.by_cell = np.argsort(cells, kind="stable")
        self.used, self.counts = np.unique(cells, return_counts=True)
        self.empty = min(self.across * self.down - len(self.used), max(1, len(self.used)))

    def __len__(self) -> int:
        return len(self.used) + self.empty

    def draw(self, rng: np.random.Generator) -> list[Crop]:
        """From top to bottom, each at random around one of its cell's objects or its middle."""
        firsts = self.counts.cumsum() - self.counts
        objects = self.centres[self.by_cell[firsts + rng.integers(self.counts)]]
        ranks = rng.choice(self.across * self.down - len(self.used), self.empty, replace=False)
        empty = ranks + np.searchsorted(self.used - np.arange(len(self.used)), ranks, side="right")
        middles = (np.column_stack(np.divmod(empty, self.across)[::-1]) + 0.5) * self.size
        points = np.concatenate([objects, middles])[np.argsort(np.append(self.used, empty))]
        corners = points - self.size * rng.uniform(0.1, 0.9, points.shape)
        corners = corners.clip(0, np.subtract(self.sample.size, self.size)).astype(int)
        return [Crop(self.sample, Window(*xy, *self.size.tolist())) for xy in corners.tolist()]


def crop_side(framing: Framing) -> int:
    return max(1, round(framing.imgsz / framing.scale))


def epoch_length(samples: Sequence[Sample], framing: Framing) -> int:
    """Its whole images and its crops."""
    side = crop_side(framing)
    return sum(len(Cells(s, side)) if framing.is_scene(s.size) else 1 for s in samples)


class Scenes:
    """It keeps the latest open, within `budget` bytes for those that are decoded whole."""

    def __init__(
        self,
        samples: Sequence[Sample],
        framing: Framing,
        opener: Callable[[Sample], Raster],
        budget: int,
    ) -> None:
        side = crop_side(framing)
        self.cells, self.zoom = [Cells(sample, side) for sample in samples], framing.imgsz / side
        self.count = sum(map(len, self.cells))
        largest = max((min(math.prod(s.size), MOST_PIXELS_AT_ONCE) for s in samples), default=1)
        self._open = lru_cache(min(max(2, budget // (4 * largest)), MOST_OPEN_SCENES))(opener)
        self._turns: dict[Sample, threading.Lock] = defaultdict(threading.Lock)

    def raster_of(self, sample: Sample) -> Raster:
        with self._turns[sample]:  # or each thread would decode it
            return self._open(sample)

    def draw(self, rng: np.random.Generator) -> list[list[Crop]]:
        """An epoch's crops, in groups that should be read together."""
        visits = []
        for cells in self.cells:
            crops, suffix = cells.draw(rng), cells.sample.image.suffix.lower()
            # Going back in a large JPEG or PNG means decoding it from its start.
            is_sequential = math.prod(cells.sample.size) > MOST_PIXELS_AT_ONCE and suffix in (
                ".png",
                ".jpg",
                ".jpeg",
            )
            step = len(crops) if is_sequential else CROPS_A_VISIT
            visits += [crops[i : i + step] for i in range(0, len(crops), step)]
        return visits
