"""The detection loss by its formulas."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rsfast.ops.box_loss.reference import box_loss, iou_and_loss
from rsfast.ops.box_loss.running_mean import moved
from rsfast.ops.detection_loss.assignment import assign
from rsfast.ops.detection_loss.predictions import BINS, Predictions, decode_boxes
from rsfast.ops.targets import unpack

GAINS = (7.5, 0.5, 1.5)  # of the box loss, the cross-entropy and the distribution focal loss


def detection_loss(
    predictions: Predictions,
    targets: Tensor,
    mean: Tensor | None,
    lifts: bool,
    momentum: float,
    *options: Any,
) -> tuple[Tensor, Tensor]:
    """The losses and the norms. `mean` is WIoU's before this batch."""
    batch, _, classes = predictions.class_logits.shape
    images, labels, boxes = unpack(targets.to(predictions.dtype), batch, classes)
    cell, box, score = assign(predictions, images, labels, boxes, lifts)

    # Cross-entropy is softplus(logit) - target x logit, and nearly every target is 0.
    class_logits = predictions.class_logits.flatten(0, 1).to(predictions.dtype)
    class_loss = F.softplus(class_logits).sum() - (score * class_logits[cell, labels[box]]).sum()

    centres, strides = (table[cell % len(table)] for table in predictions.anchors())
    logits, truth = predictions.box_logits.flatten(0, 1)[cell].to(predictions.dtype), boxes[box]
    predicted = decode_boxes(logits, centres, strides)
    if mean is not None:
        mean = moved(mean.to(truth.dtype), momentum, iou_and_loss(predicted, truth, "iou")[1])
    overlap_loss = (score * box_loss(predicted, truth, mean, *options)).sum()
    distances = torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], dim=1) / strides
    dfl = (score * _distribution_focal_loss(logits, distances)).sum()
    terms = [gain * term for gain, term in zip(GAINS, (overlap_loss, class_loss, dfl), strict=True)]
    divisor = score.sum().clamp(min=1)
    norms = torch.stack([divisor, torch.ones_like(divisor) if mean is None else mean])
    return torch.stack(terms) / divisor, norms


def _distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy against the two bins around each distance, averaged over the four sides."""
    distances = distances.clamp(0, BINS - 1.01).unsqueeze(2)
    shares = (1 - (torch.arange(BINS, device=logits.device) - distances).abs()).clamp(min=0)
    return -(shares * logits.unflatten(1, (4, BINS)).log_softmax(2)).sum(2).mean(1)
