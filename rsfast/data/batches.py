"""Augmented training batches. Each depends only on the seed, the epoch and its place."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from rsfast.data.augment import Labelled, augment
from rsfast.data.dataset import Sample
from rsfast.data.images import fit_long_side, read_image, to_batch

CACHE_BYTES = 4 << 30  # images beyond this are decoded each time


class TrainingBatches:
    def __init__(
        self, samples: Sequence[Sample], imgsz: int, batch: int, seed: int, device: torch.device
    ) -> None:
        self.samples, self.imgsz, self.seed, self.device = samples, imgsz, seed, device
        self.count = -(-len(samples) // batch)
        self.cached = min(len(samples), CACHE_BYTES // (4 * imgsz * imgsz))
        self.cache: dict[int, Labelled] = {}

    def __len__(self) -> int:
        return self.count

    def epoch(self, number: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Images (B, 3, imgsz, imgsz) and targets (T, 6), on the device."""
        order = np.random.default_rng([self.seed, number]).permutation(len(self.samples))
        # A GPU trains while the next batches are made. On a CPU that would stall the kernels.
        ahead = 2 if self.device.type == "cuda" else 0
        pending: deque[list[Future[Labelled]]] = deque()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            # Near-equal batches, since a small last one would disturb the batch norms.
            for indices in np.array_split(order, self.count):
                pending.append([pool.submit(self._augmented, number, int(i)) for i in indices])
                if len(pending) > ahead:
                    yield self._collate(pending.popleft())
            yield from map(self._collate, pending)

    def _labelled(self, index: int) -> Labelled:
        if index in self.cache:
            return self.cache[index]
        sample = self.samples[index]
        source = read_image(sample.image)
        image = fit_long_side(source, self.imgsz)
        boxes = sample.boxes * np.tile(np.divide(image.size, source.size), 2)
        labelled = image, np.hstack([sample.labels[:, None], boxes])
        if index < self.cached:
            self.cache[index] = labelled
        return labelled

    def _augmented(self, epoch: int, index: int) -> Labelled:
        rng = np.random.default_rng([self.seed, epoch, index + 1])
        members = rng.permutation([index, *rng.integers(len(self.samples), size=3)])
        return augment([self._labelled(int(i)) for i in members], self.imgsz, rng)

    def _collate(self, futures: list[Future[Labelled]]) -> tuple[Tensor, Tensor]:
        images, rows = zip(*(future.result() for future in futures), strict=True)
        targets = np.concatenate([np.insert(r, 0, i, axis=1) for i, r in enumerate(rows)])
        pixels = np.stack([np.asarray(image) for image in images])
        return to_batch(pixels, self.device), torch.from_numpy(targets).float().to(self.device)
