"""A trained model with its preprocessing and non-maximum suppression."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsfast.bands import ALL, Bands, bands_named, limits_named
from rsfast.data.images import ImageSource
from rsfast.data.rasters import Raster
from rsfast.data.resizing import fitted_size, read_resized, resized
from rsfast.data.windows import Window
from rsfast.data.workers import map_ahead, map_in_lanes
from rsfast.files import StrPath
from rsfast.framing import Framing, Scale
from rsfast.inference.detections import Detections, Options
from rsfast.inference.folding import FoldedModel, for_inference
from rsfast.inference.folding.model import Candidates
from rsfast.inference.scenes import Grid, merge_tiles, read_tiles
from rsfast.models.weights import BUNDLED, Weights, load_weights
from rsfast.ops import nms
from rsfast.ops.decoding import LABEL, SCORE
from rsfast.ops.devices import inference_dtype, resolve_device

Progress = Callable[[int, int], None]  # takes the tiles that are done, and all of them

GPU_GROUP = 32  # consecutive images, of which those of one size are a batch


class Prepared(NamedTuple):
    """An image or a tile, scaled for the model."""

    pixels: Tensor  # uint8 (bands, height, width)
    source_size: tuple[int, int]


class Detector:
    """It takes the weights as they are at its first prediction. Any thread may call it."""

    def __init__(self, weights: Weights, precision: str = "auto") -> None:
        self.weights, self.model, self.names = weights, weights.model.eval(), weights.names
        self.imgsz, self.bands = weights.imgsz, weights.bands
        self.device = next(self.model.parameters()).device
        self.dtype = inference_dtype(precision, self.device)

    @cached_property
    def folded(self) -> FoldedModel:
        return for_inference(self.model, self.dtype)

    def refold(self) -> None:
        """After the model's weights have changed."""
        self.__dict__.pop("folded", None)

    @property
    def group(self) -> int:
        """Only so many consecutive images affect one another's rounding."""
        return 1 if self.device.type == "cpu" else GPU_GROUP

    def predict(
        self,
        source: ImageSource,
        conf: float = Options.conf,
        iou: float | None = None,
        *,
        scale: Scale = None,
        overlap: float = Options.overlap,
        bands: str | Sequence[int | str] | None = None,
        value_range: Sequence[float] | None = None,
        progress: Progress | None = None,
    ) -> Detections:
        """Find every object that scores above `conf`, in a path, a PIL image or an array.

        Of two boxes of one class whose IoU exceeds `iou`, the worse is dropped. It defaults to 0.7,
        or to 0.45 for ssd and fessd.

        A scene is taken in tiles that share `overlap` of their side. `scale` is the model's pixels
        for each of the source's, or "fit" to resize it whole; by default, it follows the training.
        `progress(done, total)` counts the tiles. `bands` are the source's to use, such as
        (5, 3, 2), and `value_range` the values that become black and white.
        """
        options = Options(conf, iou, scale, overlap, bands, value_range)
        with self.open(source, options) as raster:
            return self.detect_in(raster, options, progress)

    def detect_in(
        self, raster: Raster, options: Options, progress: Progress | None = None
    ) -> Detections:
        """As `predict`, in a source that is already open."""
        if self.is_scene(raster, options):
            return self.detect_scene(raster, options, progress)
        return self.detect([self.prepare(raster)], options)[0]

    def bands_for(self, options: Options) -> Bands:
        """One band may stand for all three colours."""
        bands, count = bands_named(options.bands) or self.bands, len(self.bands)
        if bands == ALL:
            return ALL
        if len(bands) not in (count, 1 if count == 3 else count):
            raise ValueError(f"The model reads {count} bands, not the {len(bands)} that are given.")
        return bands * (count // len(bands))

    def open(self, source: ImageSource, options: Options, window: Window | None = None) -> Raster:
        """A source with the bands and the scaling that the model expects."""
        limits = limits_named(options.value_range)
        raster = Raster(source, self.bands_for(options), self.weights.scaling, limits, window)
        if raster.bands != len(self.bands):
            raise ValueError(
                f"{raster.source.name} has {raster.bands} bands, and the model reads "
                f"{len(self.bands)}."
            )
        return raster

    def framing_for(self, options: Options) -> Framing:
        """Which sizes are tiled, and at what scale."""
        return replace(self.weights.framing, imgsz=self.imgsz).at(options.scale)

    def is_scene(self, raster: Raster, options: Options) -> bool:
        """Whether it is tiled, and not resized whole."""
        return self.framing_for(options).is_scene(raster.size)

    def prepare(self, raster: Raster) -> Prepared:
        """The whole image. It has no pixels if the file marks all of them as empty."""
        pixels = read_resized(raster, fitted_size(raster.size, self.imgsz))
        is_empty = raster.choice.may_be_empty and _is_flat(pixels.permute(1, 2, 0).numpy())
        return Prepared(pixels[:, :0] if is_empty else pixels, raster.size)

    def padded_size(self, image: Prepared) -> tuple[int, ...]:
        """Height and width."""
        return tuple(map(self.model.padded, image.pixels.shape[1:]))

    def detect(self, images: Sequence[Prepared], options: Options) -> list[Detections]:
        """In whole images. Those of one padded size make a batch."""
        found, alike = (
            [Detections.of(torch.empty(0, 6), self.names)] * len(images),
            defaultdict(list),
        )
        for index, image in enumerate(images):
            if image.pixels.numel():
                alike[self.padded_size(image)].append(index)
        for size, indices in alike.items():
            batch = [images[index] for index in indices]
            candidates = self._candidates([x.pixels for x in batch], size, options.conf)
            for index, (own, _) in zip(
                indices, self.select(candidates, batch, options), strict=True
            ):
                found[index] = own
        return found

    def _candidates(self, pixels: Sequence[Tensor], size: Sequence[int], conf: float) -> Candidates:
        found = self.folded.candidates(pixels, size, conf)
        if self.dtype is not torch.float16 or found.rows.isfinite().all():
            return found
        warnings.warn("The model overflows float16, so it goes on in float32.", stacklevel=2)
        self.dtype = torch.float32
        self.refold()
        return self.folded.candidates(pixels, size, conf)

    def select(
        self, candidates: Candidates, images: Sequence[Prepared], options: Options
    ) -> list[tuple[Detections, Tensor]]:
        """Each image's detections, and the anchor that each comes from."""
        rows, owners, anchors = candidates
        if not rows.isfinite().all():
            raise ValueError("The model's outputs are not finite, so its weights are damaged.")
        sizes = [(x.source_size * 2, tuple(x.pixels.shape[:0:-1]) * 2) for x in images]
        limits, scaled = rows.new_tensor(sizes)[owners].unbind(1)
        rows[:, :4] = boxes = (rows[:, :4] * (limits / scaled)).clamp(min=0).minimum(limits)
        labels = owners * len(self.names) + rows[:, LABEL].long()
        kept = nms(boxes, rows[:, SCORE], labels, self._iou(options))
        kept = kept[(boxes[kept, 2:] > boxes[kept, :2]).all(1)]
        owners, order = owners[kept].cpu().sort(stable=True)
        counts = owners.bincount(minlength=len(images)).tolist()
        parts = (t[kept].cpu()[order].split(counts) for t in (rows, anchors))
        return [(Detections.of(own, self.names), a) for own, a in zip(*parts, strict=True)]

    def detect_each[Item, Other](
        self,
        load: Callable[[Item], tuple[Other, Prepared | None]],
        items: Iterable[Item],
        count: int,
        options: Options,
    ) -> Iterator[tuple[Other, Detections | None]]:
        """In order, what `load` gives for each of `count` items, with any image's detections.

        Threads call `load`. On a CPU, each also detects in what it has loaded.
        """

        def finish(loaded: Sequence[tuple[Other, Prepared | None]]) -> list[Any]:
            found = iter(self.detect([image for _, image in loaded if image], options))
            return [(other, image and next(found)) for other, image in loaded]

        self.folded  # noqa: B018, which threads would otherwise race to make
        if self.device.type == "cpu":
            yield from map_in_lanes(lambda item: finish([load(item)])[0], items, count)
            return
        loaded = map_ahead(load, items, torch.get_num_threads(), 2 * GPU_GROUP)
        while group := list(islice(loaded, GPU_GROUP)):
            yield from finish(group)

    def detect_scene(
        self, raster: Raster, options: Options, progress: Progress | None = None
    ) -> Detections:
        """Tile by tile, merged across the seams."""
        grid = Grid(raster.size, self.framing_for(options), options.overlap)
        load, tables = partial(_prepare_tile, grid, raster.bands), [np.empty((0, 7), np.float32)]
        with closing(read_tiles(raster, grid)) as parts:
            for done, (tile, found) in enumerate(
                self.detect_each(load, parts, len(grid), options), 1
            ):
                if found:
                    columns = found.boxes, found.scores, found.labels, np.full(len(found), tile)
                    tables.append(np.column_stack(columns))
                if progress:
                    progress(done, len(grid))
        table = np.concatenate(tables, dtype=np.float64)
        rows, tiles = table[:, :6], table[:, 6].astype(np.int64)
        rows[:, :4] += grid.boxes(tiles)[:, [0, 1, 0, 1]]
        merged = torch.from_numpy(merge_tiles(rows, tiles, grid)).float()
        merged[:, :4] = boxes = (merged[:, :4] * grid.reduction).minimum(
            merged.new_tensor(raster.size * 2)
        )
        kept = nms(boxes, merged[:, SCORE], merged[:, LABEL], self._iou(options))
        return Detections.of(merged[kept[(boxes[kept, 2:] > boxes[kept, :2]).all(1)]], self.names)

    def _iou(self, options: Options) -> float:
        return self.model.NMS_IOU if options.iou is None else options.iou


def _prepare_tile(
    grid: Grid, bands: int, tile: tuple[int, list[np.ndarray]]
) -> tuple[int, Prepared | None]:
    """A tile of one colour, as an empty one is, shows nothing."""
    number, parts = tile
    if _is_flat(pixels := np.concatenate(parts)):
        return number, None
    return number, Prepared(
        resized(pixels, bands, grid.scaled_tile), (pixels.shape[1], len(pixels))
    )


def _is_flat(pixels: np.ndarray) -> bool:
    return all((part == pixels[0, 0]).all() for part in (pixels[::32, ::32], pixels))


def load(
    weights: StrPath | None = None,
    device: str | int | torch.device | None = None,
    precision: str = "auto",
) -> Detector:
    """Open a weights file, on a GPU if there is one.

    Without `weights`, it is the bundled RS-FeatFuseNet. That knows NWPU VHR-10's ten classes, and
    is for research only.

    `precision` is "float32", "bfloat16" or "float16". "auto" is the fastest on this hardware.
    """
    loaded = load_weights(BUNDLED if weights is None else weights)
    loaded.model.place(resolve_device(device))
    return Detector(loaded, precision)
