"""Decoded training images, on the training device, within a memory budget."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsfast.bands import Bands, Scaling
from rsfast.data.augment import Source
from rsfast.data.crops import Crop, Scenes
from rsfast.data.dataset import Sample
from rsfast.data.rasters import Raster
from rsfast.data.resizing import PADDING, fitted_size, read_resized, scaled_size
from rsfast.data.workers import map_batches
from rsfast.framing import Framing
from rsfast.ops.mosaic import padded_bands

CPU_BUDGET, GPU_SHARE = 4 << 30, 0.25  # bytes, and of the memory that is free

Item = int | Crop  # a whole image's number, or part of a scene


def default_budget(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return int(GPU_SHARE * torch.cuda.mem_get_info(device)[0]) if on_gpu else CPU_BUDGET


class Decoded(NamedTuple):
    item: Item
    pixels: Tensor  # (height, width, padded bands), on the host
    rows: np.ndarray


class ImagePool:
    """The first whole images keep their slots. The others, and crops, pass through a ring."""

    def __init__(
        self,
        samples: Sequence[Sample],
        framing: Framing,
        ring: int,
        device: torch.device,
        budget: int,
        bands: Bands,
        scaling: Scaling = (),
    ) -> None:
        self.imgsz, self.bands, self.scaling, self.passed = framing.imgsz, bands, scaling, 0
        self.whole = [sample for sample in samples if not framing.is_scene(sample.size)]
        scenes = [sample for sample in samples if framing.is_scene(sample.size)]
        self.scenes = Scenes(scenes, framing, self._open, min(budget, CPU_BUDGET) // 2)
        self.count = len(self.whole) + self.scenes.count  # in an epoch
        shape, self.ring = (self.imgsz**2, padded_bands(len(bands))), min(ring, self.count)
        room = max(self.ring, budget // (shape[0] * shape[1]))
        holds_all = not scenes and room >= self.count
        self.resident = self.count if holds_all else min(len(self.whole), room - self.ring)
        slots = self.resident + (0 if holds_all else self.ring)
        self.pixels = torch.empty(slots, *shape, dtype=torch.uint8, device=device)
        self.cached: dict[Item, Source] = {}

    @property
    def host_bytes(self) -> int:
        return self.pixels.nbytes if self.pixels.is_cpu else 0

    def draw(self, rng: np.random.Generator) -> list[Item]:
        """An epoch's items, in random order."""
        visits: list[Sequence[Item]] = [[index] for index in range(len(self.whole))]
        visits += self.scenes.draw(rng)
        return [item for index in rng.permutation(len(visits)) for item in visits[index]]

    def load(self, batches: Sequence[Sequence[Item]]) -> Iterator[list[Source]]:
        """Each batch of items in turn. A source stays valid until `ring` more have been given."""
        wanted, kept = [], set(self.cached)
        for batch in batches:
            wanted.append([item for item in batch if item not in kept])
            kept.update(filter(self._is_resident, batch))
        decoded = map_batches(self._decode, wanted, self.pixels.device)
        for batch, images in zip(batches, decoded, strict=True):
            stored = {image.item: self._store(image) for image in images}
            yield [stored.get(item) or self.cached[item] for item in batch]

    def _is_resident(self, item: Item) -> bool:
        return isinstance(item, int) and item < self.resident

    def _open(self, sample: Sample) -> Raster:
        return Raster(sample.image, self.bands, self.scaling, window=sample.window)

    def _decode(self, item: Item) -> Decoded:
        """Any thread may call this."""
        if isinstance(item, int):
            with self._open(sample := self.whole[item]) as raster:
                planes = read_resized(raster, size := fitted_size(raster.size, self.imgsz))
        else:
            sample, size = (
                item.sample.cropped(item.window),
                scaled_size(item.window.size, self.scenes.zoom),
            )
            planes = read_resized(self.scenes.raster_of(item.sample), size, item.window)
        shape = (*size[::-1], self.pixels.shape[2])
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=self.pixels.is_cuda)
        for band, plane in enumerate(planes):
            pixels.numpy()[..., band] = plane.numpy()
        zoom = np.tile(np.divide(size, sample.size), 2)
        boxes = sample.boxes * zoom
        if len(sample.ignored):
            _paint_out(pixels.numpy(), sample.ignored[:, :4] * zoom, boxes)
        return Decoded(item, pixels, np.hstack([sample.labels[:, None], boxes]))

    def _store(self, decoded: Decoded) -> Source:
        item, pixels, rows = decoded
        stays = isinstance(item, int) and self._is_resident(item)
        slot = item if isinstance(item, int) and stays else self.resident + self.passed % self.ring
        self.passed += not stays
        height, width, _ = pixels.shape
        self.pixels[slot, : height * width].copy_(pixels.flatten(0, 1), non_blocking=True)
        source = Source(slot, (width, height), rows)
        if stays:
            self.cached[item] = source
        return source


def _paint_out(pixels: np.ndarray, regions: np.ndarray, boxes: np.ndarray) -> None:
    """Ignored regions are neither objects nor background. Labelled objects within them stay."""
    hidden = np.zeros(pixels.shape[:2], bool)
    for hides, table in ((True, regions), (False, boxes)):
        corners = np.hstack([np.floor(table[:, :2]), np.ceil(table[:, 2:])]).astype(int)
        for x1, y1, x2, y2 in corners.tolist():
            hidden[y1:y2, x1:x2] = hides
    pixels[hidden] = PADDING
