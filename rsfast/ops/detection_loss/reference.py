"""The detection loss by its formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rsfast.ops.detection_loss.assignment import assign
from rsfast.ops.detection_loss.predictions import BINS, Predictions, decode_boxes
from rsfast.ops.focal_ciou.reference import focal_ciou

GAINS = (7.5, 0.5, 1.5)  # of the box loss, the cross-entropy and the distribution focal loss


def detection_loss(predictions: Predictions, targets: Tensor, gamma: float, hard: bool) -> Tensor:
    images, labels, boxes = unpack(targets.to(predictions.dtype), predictions.class_logits)
    cell, box, score = assign(predictions, images, labels, boxes)

    # Cross-entropy is softplus(logit) - target x logit, and nearly every target is 0.
    class_logits = predictions.class_logits.flatten(0, 1).to(predictions.dtype)
    class_loss = F.softplus(class_logits).sum() - (score * class_logits[cell, labels[box]]).sum()

    centres, strides = (table[cell % len(table)] for table in predictions.anchors())
    logits, truth = predictions.box_logits.flatten(0, 1)[cell].to(predictions.dtype), boxes[box]
    box_loss = (
        score * focal_ciou(decode_boxes(logits, centres, strides), truth, gamma, hard)
    ).sum()
    distances = torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], dim=1) / strides
    dfl = (score * _distribution_focal_loss(logits, distances)).sum()
    terms = [gain * term for gain, term in zip(GAINS, (box_loss, class_loss, dfl), strict=True)]
    return torch.stack(terms) / score.sum().clamp(min=1)


def _distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy against the two bins around each distance, averaged over the four sides."""
    distances = distances.clamp(0, BINS - 1.01).unsqueeze(2)
    shares = (1 - (torch.arange(BINS, device=logits.device) - distances).abs()).clamp(min=0)
    return -(shares * logits.unflatten(1, (4, BINS)).log_softmax(2)).sum(2).mean(1)


def unpack(targets: Tensor, class_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Images, labels and boxes of the rows that are not padding. A bad row is an error."""
    batch, _, classes = class_logits.shape
    targets = targets[targets[:, 1] != -1]
    indices, boxes = targets[:, :2].long(), targets[:, 2:]
    images, labels = indices.unbind(1)
    valid = ((indices == targets[:, :2]) & (indices >= 0)).all(1) & (images < batch)
    valid &= (labels < classes) & boxes.isfinite().all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
    if not valid.all():
        raise ValueError(
            f"The target {targets[~valid][0].tolist()} needs an image index below {batch}, a class "
            f"below {classes} or -1, and a finite box with x1 <= x2 and y1 <= y2."
        )
    return images, labels, boxes
