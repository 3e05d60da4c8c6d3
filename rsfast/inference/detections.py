"""What a detector finds, and the options that decide it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rsfast.bands import bands_named, limits_named
from rsfast.framing import Scale, scale_named

LARGEST_OVERLAP = 0.75


@dataclass(frozen=True)
class Detections:
    """One image's boxes, best first, on the CPU."""

    boxes: Tensor  # (N, 4) x1, y1, x2, y2 in the source's pixels
    scores: Tensor  # (N,)
    labels: Tensor  # (N,) indices into `names`
    names: tuple[str, ...]  # of all the model's classes

    @classmethod
    def of(cls, table: Tensor, names: tuple[str, ...]) -> Self:
        """From (N, 6) rows of a box, its score and its class."""
        boxes, scores = (part.to(torch.float32, copy=True) for part in (table[:, :4], table[:, 4]))
        return cls(boxes.contiguous(), scores, table[:, 5].long(), names)

    def __len__(self) -> int:
        return len(self.scores)

    def rows(self) -> list[tuple[list[float], float, str]]:
        """Each box with its score and its class's name."""
        names = [self.names[label] for label in self.labels.tolist()]
        return list(zip(self.boxes.tolist(), self.scores.tolist(), names, strict=True))


@dataclass(frozen=True)
class Options:
    """As `Detector.predict` describes them."""

    conf: float = 0.25
    iou: float | None = None
    scale: Scale = None
    overlap: float = 0.2
    bands: str | Sequence[int | str] | None = None
    value_range: str | Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.conf <= 1 and 0 <= (self.iou or 0) <= 1):
            raise ValueError(
                f"conf and iou must be between 0 and 1, not {self.conf} and {self.iou}."
            )
        if not 0.05 <= self.overlap <= LARGEST_OVERLAP:
            raise ValueError(f"overlap must be from 0.05 to {LARGEST_OVERLAP}, not {self.overlap}.")
        scale_named(self.scale), bands_named(self.bands), limits_named(self.value_range)
