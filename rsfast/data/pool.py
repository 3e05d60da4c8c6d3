"""Decoded training images, on the training device, within a memory budget."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsfast.bands import Bands
from rsfast.data.augment import Source
from rsfast.data.dataset import Sample
from rsfast.data.images import read_image
from rsfast.data.resizing import PADDING, fit_long_side
from rsfast.data.workers import map_batches
from rsfast.ops.devices import staged
from rsfast.ops.mosaic import padded_bands

CPU_BUDGET, GPU_SHARE = 4 << 30, 0.25  # bytes, and of the memory that is free


def default_budget(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return int(GPU_SHARE * torch.cuda.mem_get_info(device)[0]) if on_gpu else CPU_BUDGET


class Decoded(NamedTuple):
    number: int  # of its sample
    pixels: Tensor  # (height, width, padded bands), on the host
    rows: np.ndarray


class ImagePool:
    """The first images keep their slots. The others pass through a ring of `ring` more."""

    def __init__(
        self,
        samples: Sequence[Sample],
        imgsz: int,
        ring: int,
        device: torch.device,
        budget: int,
        bands: Bands,
    ) -> None:
        shape = (imgsz * imgsz, padded_bands(len(bands)))
        slots = min(len(samples), max(ring, budget // (shape[0] * shape[1])))
        self.samples, self.imgsz, self.ring, self.passed = samples, imgsz, ring, 0
        self.bands = bands
        self.resident = slots if slots == len(samples) else slots - ring
        self.pixels = torch.empty(slots, *shape, dtype=torch.uint8, device=device)
        self.cached: dict[int, Source] = {}

    @property
    def host_bytes(self) -> int:
        return self.pixels.nbytes if self.pixels.is_cpu else 0

    def load(self, batches: Sequence[Sequence[int]]) -> Iterator[list[Source]]:
        """Each batch of samples in turn. A source stays valid until `ring` more have been given."""
        wanted, kept = [], set(self.cached)
        for batch in batches:
            wanted.append([index for index in batch if index not in kept])
            kept.update(index for index in batch if index < self.resident)
        decoded = map_batches(self._decode, wanted, self.pixels.device)
        for batch, images in zip(batches, decoded, strict=True):
            stored = {image.number: self._store(image) for image in images}
            yield [stored.get(index) or self.cached[index] for index in batch]

    def _decode(self, index: int) -> Decoded:
        """Any thread may call this."""
        sample = self.samples[index]
        image = read_image(sample.image, self.bands)
        pixels = fit_long_side(image, self.imgsz)
        zoom = np.tile(np.divide(pixels.shape[1::-1], image.size), 2)
        boxes = sample.boxes * zoom
        if len(sample.ignored):
            _paint_out(pixels, sample.ignored[:, :4] * zoom, boxes)
        rows = np.hstack([sample.labels[:, None], boxes])
        return Decoded(index, staged(pixels, torch.uint8, self.pixels.device), rows)

    def _store(self, decoded: Decoded) -> Source:
        index, pixels, rows = decoded
        slot = index if index < self.resident else self.resident + self.passed % self.ring
        self.passed += index >= self.resident
        height, width, _ = pixels.shape
        self.pixels[slot, : height * width].copy_(pixels.flatten(0, 1), non_blocking=True)
        source = Source(slot, (width, height), rows)
        if index < self.resident:
            self.cached[index] = source
        return source


def _paint_out(pixels: np.ndarray, regions: np.ndarray, boxes: np.ndarray) -> None:
    """Ignored regions are neither objects nor background. Labelled objects within them stay."""
    hidden = np.zeros(pixels.shape[:2], bool)
    for hides, table in ((True, regions), (False, boxes)):
        corners = np.hstack([np.floor(table[:, :2]), np.ceil(table[:, 2:])]).astype(int)
        for x1, y1, x2, y2 in corners.tolist():
            hidden[y1:y2, x1:x2] = hides
    pixels[hidden] = PADDING
