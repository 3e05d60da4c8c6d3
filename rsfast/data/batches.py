"""Augmented training batches. Each depends only on the seed, the epoch and its place."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from rsfast import ops
from rsfast.bands import RGB, Bands, Scaling
from rsfast.data.augment import CANDIDATES, plan_mosaics
from rsfast.data.dataset import Sample
from rsfast.data.pool import ImagePool, default_budget
from rsfast.data.resizing import PADDING
from rsfast.framing import FIT, Framing
from rsfast.ops.devices import staged
from rsfast.ops.mosaic import padded_bands
from rsfast.processes import ALONE, Processes

# An image's partners in its mosaic come from a window of the latest images, so data that the
# cache cannot hold is decoded once an epoch and not for each piece. A narrow window costs accuracy.
WINDOW_BYTES, WINDOW_BATCHES = 512 * 640**2 * 4, 8  # whichever is more


class TrainingBatches:
    def __init__(
        self,
        samples: Sequence[Sample],
        framing: Framing | int,
        batch: int,
        seed: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        cache_bytes: int | None = None,
        bands: Bands = RGB,
        processes: Processes = ALONE,
        scaling: Scaling = (),
    ) -> None:
        """`batch` counts the images of all the processes, and each gets an equal share of them.

        A number for `framing` is the size that every image is resized to.
        """
        if isinstance(framing, int):
            framing = Framing.usual(framing).at(FIT)
        self.processes, imgsz = processes, framing.imgsz
        self.imgsz, self.seed, self.device, self.dtype = imgsz, seed, device, dtype
        budget = default_budget(device) if cache_bytes is None else cache_bytes
        window = max(
            WINDOW_BYTES // (imgsz**2 * padded_bands(len(bands))),
            WINDOW_BATCHES * batch // processes.count,
        )
        self.pool = ImagePool(samples, framing, window, device, budget, bands, scaling)
        self.count = -(-self.pool.count // batch)

    def __len__(self) -> int:
        return self.count

    def epoch(self, number: int, progress: float = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Images (B, bands, imgsz, imgsz) and targets (T, 6), on the device. See plan_mosaics."""
        pool, rng = self.pool, np.random.default_rng([self.seed, number])
        items, order = pool.draw(rng), np.arange(pool.count)
        # Near-equal batches, since a small last one would disturb the batch norms.
        batches = np.array_split(order, len(self))
        if (count := self.processes.count) > 1:  # a batch that does not divide repeats some images
            rank = self.processes.rank
            batches = [np.resize(b, len(b) + -len(b) % count)[rank::count] for b in batches]
            order, rng = np.concatenate(batches), rng.spawn(count)[rank]
        # The window starts on the epoch's last images, so that all are partners equally often.
        last = order[-pool.ring :]
        lead = np.array_split(last, -(-len(last) // len(batches[0])))
        loaded = pool.load([[items[i] for i in indices] for indices in (*lead, *batches)])
        recent = deque(chain.from_iterable(islice(loaded, len(lead))), maxlen=pool.ring)
        for batch in loaded:
            recent.extend(batch)
            own = np.arange(len(recent) - len(batch), len(recent))
            partners = rng.integers(len(recent), size=(len(batch), CANDIDATES - 1))
            sources = [recent[i] for i in np.column_stack([own, partners]).flat]
            patches, colours, targets = (
                staged(array, torch.float32, self.device).to(self.device, non_blocking=True)
                for array in plan_mosaics(sources, self.imgsz, rng, progress)
            )
            shape = (len(pool.bands), self.imgsz, self.imgsz)
            yield ops.mosaic(pool.pixels, patches, colours, shape, PADDING, self.dtype), targets
