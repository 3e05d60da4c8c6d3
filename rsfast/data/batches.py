"""Augmented training batches. Each depends only on the seed, the epoch and its place."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rsfast import ops
from rsfast.data.augment import Source, plan_mosaics
from rsfast.data.dataset import Sample
from rsfast.data.images import BANDS, PADDING
from rsfast.data.pool import ImagePool, default_budget
from rsfast.data.workers import map_batches
from rsfast.ops.devices import staged

# An image's three partners in its mosaic come from this many batches, the latest being its own.
# So data that the cache cannot hold is decoded once an epoch, and not four times.
PARTNER_BATCHES = 8


class TrainingBatches:
    def __init__(
        self,
        samples: Sequence[Sample],
        imgsz: int,
        batch: int,
        seed: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        cache_bytes: int | None = None,
    ) -> None:
        self.imgsz, self.seed, self.device, self.dtype = imgsz, seed, device, dtype
        self.count = -(-len(samples) // batch)
        budget = default_budget(device) if cache_bytes is None else cache_bytes
        self.pool = ImagePool(samples, imgsz, PARTNER_BATCHES * batch, device, budget)

    def __len__(self) -> int:
        return self.count

    def epoch(self, number: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Images (B, 3, imgsz, imgsz) and targets (T, 6), on the device."""
        pool, rng = self.pool, np.random.default_rng([self.seed, number])
        # Near-equal batches, since a small last one would disturb the batch norms.
        batches = [
            b.tolist() for b in np.array_split(rng.permutation(len(pool.samples)), len(self))
        ]
        uncached = [[index for index in batch if index not in pool.cached] for batch in batches]
        recent: deque[Source] = deque(maxlen=pool.ring)
        for batch, decoded in zip(
            batches, map_batches(pool.decode, uncached, self.device), strict=True
        ):
            stored = {image.number: pool.store(image) for image in decoded}
            recent.extend(stored.get(index) or pool.cached[index] for index in batch)
            own = np.arange(len(recent) - len(batch), len(recent))
            members = np.column_stack([own, rng.integers(len(recent), size=(len(batch), 3))])
            sources = [recent[i] for i in rng.permuted(members, axis=1).flat]
            patches, colours, targets = (
                staged(array, torch.float32, self.device).to(self.device, non_blocking=True)
                for array in plan_mosaics(sources, self.imgsz, rng)
            )
            shape = (BANDS, self.imgsz, self.imgsz)
            yield ops.mosaic(pool.pixels, patches, colours, shape, PADDING, self.dtype), targets
