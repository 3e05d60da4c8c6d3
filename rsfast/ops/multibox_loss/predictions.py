"""The outputs of SSD's head, and the coding of boxes as offsets from priors."""

from typing import NamedTuple

import torch
from torch import Tensor

CENTRE_VARIANCE, SIZE_VARIANCE = 0.1, 0.2
LARGEST_GROWTH = 10.0  # of a side's logarithm, so that any finite offset gives a finite box


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode(boxes: Tensor, priors: Tensor) -> Tensor:
    (centres, sizes), (origins, units) = _centres_and_sizes(boxes), _centres_and_sizes(priors)
    shifts, growths = (centres - origins) / units, (sizes / units).log()
    return torch.cat([shifts / CENTRE_VARIANCE, growths / SIZE_VARIANCE], dim=-1)


class PriorPredictions(NamedTuple):
    offsets: Tensor  # (B, priors, 4)
    class_logits: Tensor  # (B, priors, 1 + classes), the background first
    priors: Tensor  # (priors, 4) x1, y1, x2, y2 in pixels, in float32 at least

    def log_odds(self) -> Tensor:
        """(B, priors, classes): of each class against the background."""
        return self.class_logits[..., 1:] - self.class_logits[..., :1]

    def decode(self) -> Tensor:
        """(B, 4 + classes, priors): cx, cy, w, h in pixels, then the scores."""
        (origins, units), dtype = _centres_and_sizes(self.priors), self.priors.dtype
        shifts, growths = self.offsets.to(dtype).chunk(2, dim=2)
        centres = origins + shifts * CENTRE_VARIANCE * units
        sizes = (growths * SIZE_VARIANCE).clamp(max=LARGEST_GROWTH).exp() * units
        scores = self.class_logits.to(dtype).softmax(2)[..., 1:]
        return torch.cat([part.transpose(1, 2) for part in (centres, sizes, scores)], dim=1)
