"""From a head's logits to boxes, in one pass of csrc/common/decoding.h on a CPU or a GPU."""

import torch
from torch import Tensor

from rsfast.ops.detection_loss.predictions import Predictions
from rsfast.ops.kernels import shared_kernels
from rsfast.ops.multibox_loss.predictions import PriorPredictions

SCORE, LABEL, FIELDS = 4, 5, 6  # of a candidate, after its x1, y1, x2, y2


def result_shape(
    predictions: Predictions | PriorPredictions, width: int, has_conf: bool
) -> tuple[int, int, int]:
    """For `width` class logits at each anchor."""
    batch, anchors, _ = predictions.class_logits.shape
    rows = 4 + width - isinstance(predictions, PriorPredictions)
    return (batch, anchors, FIELDS) if has_conf else (batch, rows, anchors)


def decode(predictions: Predictions | PriorPredictions, conf: Tensor | None, found: Tensor) -> None:
    """Fills `found` as `predictions.decode()` would, from contiguous float32 logits.

    With `conf`, a float32 on their device, it holds each anchor's candidate. Of one that does not
    score above `conf`, only the score is written.
    """
    boxes, classes, anchors = predictions
    levels, priors = ([], anchors) if isinstance(anchors, Tensor) else (anchors, None)
    kernels, place = shared_kernels(found)
    kernels.decode_anchors((boxes, classes, levels, priors, conf, found), place)


def candidates_of(outputs: Tensor) -> Tensor:
    """The reference: (B, anchors, FIELDS) from a model's (B, 4 + classes, anchors)."""
    centres, sizes, (scores, labels) = outputs[:, :2], outputs[:, 2:4], outputs[:, 4:].max(1)
    parts = [centres - sizes / 2, centres + sizes / 2, scores[:, None], labels[:, None]]
    return torch.cat(parts, dim=1).transpose(1, 2)
