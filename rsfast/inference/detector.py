"""A trained model with its preprocessing and non-maximum suppression."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rsfast.data.images import ImageSource, read_image
from rsfast.data.resizing import PADDING, fit_long_side, fitted_size
from rsfast.files import StrPath
from rsfast.models.weights import Weights, load_weights
from rsfast.ops import nms
from rsfast.ops.devices import resolve_device


@dataclass(frozen=True)
class Detections:
    """One image's boxes, best first, on the CPU."""

    boxes: Tensor  # (N, 4) x1, y1, x2, y2 in the source's pixels
    scores: Tensor  # (N,)
    labels: Tensor  # (N,) indices into `names`
    names: tuple[str, ...]  # of all the model's classes

    def __len__(self) -> int:
        return len(self.scores)

    def rows(self) -> list[tuple[list[float], float, str]]:
        """Each box with its score and its class's name."""
        names = [self.names[label] for label in self.labels.tolist()]
        return list(zip(self.boxes.tolist(), self.scores.tolist(), names, strict=True))


class Prepared(NamedTuple):
    """An image as the model takes it: scaled, then padded below and to the right."""

    pixels: np.ndarray  # uint8 (H, W, 4), as fit_long_side gives
    source_size: tuple[int, int]
    scaled_size: tuple[int, int]


class Detector:
    def __init__(self, weights: Weights) -> None:
        self.model, self.names, self.imgsz = weights.model.eval(), weights.names, weights.imgsz
        self.bands, self.scaling = weights.bands, torch.tensor(weights.scaling)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def predict(
        self, source: ImageSource, conf: float = 0.25, iou: float | None = None
    ) -> Detections:
        """Find every object that scores above `conf`, in a path, a PIL image or a uint8 RGB array.

        Of two boxes of one class whose IoU exceeds `iou`, the worse is dropped. It defaults to 0.7,
        or to 0.45 for ssd and fessd.
        """
        return self.detect([self.prepare(source)], conf, iou)[0]

    def prepare(self, source: ImageSource) -> Prepared:
        """Any thread may call this."""
        image = read_image(source, self.bands)
        scaled = fit_long_side(image, self.imgsz)
        height, width, _ = scaled.shape
        padded = np.full((*self.padded_size(image.size)[::-1], 4), PADDING, np.uint8)
        padded[:height, :width] = scaled
        return Prepared(padded, image.size, (width, height))

    def padded_size(self, source_size: tuple[int, int]) -> tuple[int, ...]:
        return tuple(map(self.model.padded, fitted_size(source_size, self.imgsz)))

    def batch_of(self, images: Sequence[Prepared]) -> Tensor:
        """The model's input, from images of one padded size."""
        pixels = torch.from_numpy(np.stack([image.pixels for image in images])).to(self.device)
        low, high = self.scaling.to(self.device).unbind(1)
        scaled = pixels[..., : len(self.bands)].float().sub_(low).div_(high - low)
        return scaled.permute(0, 3, 1, 2)

    @torch.no_grad()
    def detect(
        self, images: Sequence[Prepared], conf: float, iou: float | None = None
    ) -> list[Detections]:
        """For images of one padded size, as one batch."""
        return [
            found for found, _ in self.select(self.model(self.batch_of(images)), images, conf, iou)
        ]

    def select(
        self, outputs: Tensor, images: Sequence[Prepared], conf: float, iou: float | None = None
    ) -> list[tuple[Detections, Tensor]]:
        """The detections in each image's output, and the anchor that each comes from."""
        iou = self.model.NMS_IOU if iou is None else iou
        if not (0 <= conf <= 1 and 0 <= iou <= 1):
            raise ValueError(f"conf and iou must be between 0 and 1, not {conf} and {iou}.")
        if not outputs.isfinite().all():
            raise ValueError("The model's outputs are not finite, so its weights are damaged.")
        scores, labels = outputs[:, 4:].max(1)
        owners, anchors = (scores > conf).nonzero().unbind(1)
        scores, labels = scores[owners, anchors], labels[owners, anchors]
        centres, sizes = outputs[owners, :4, anchors].chunk(2, dim=1)
        extents = outputs.new_tensor([(i.source_size * 2, i.scaled_size * 2) for i in images])
        limits, scaled = extents[owners].unbind(1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
        boxes = (boxes * (limits / scaled)).clamp(min=0).minimum(limits)
        kept = nms(boxes, scores, owners * len(self.names) + labels, iou)
        kept = kept[(boxes[kept, 2:] > boxes[kept, :2]).all(1)]
        owners, order = owners[kept].cpu().sort(stable=True)
        counts = owners.bincount(minlength=len(images)).tolist()
        parts = (t[kept].cpu()[order].split(counts) for t in (boxes, scores, labels, anchors))
        return [(Detections(b, s, c, self.names), a) for b, s, c, a in zip(*parts, strict=True)]


def load(weights: StrPath, device: str | int | torch.device | None = None) -> Detector:
    """Open a weights file, on a GPU if there is one."""
    loaded = load_weights(weights)
    loaded.model.place(resolve_device(device))
    return Detector(loaded)
