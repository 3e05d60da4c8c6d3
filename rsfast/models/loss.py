"""The detection loss: boxes, binary cross-entropy and distribution focal loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.models.assignment import assign
from rsfast.models.head import BINS, Predictions, decode_boxes
from rsfast.nn import FocalCIoULoss

BOX_GAIN, CLASS_GAIN, DFL_GAIN = 7.5, 0.5, 1.5


class DetectionLoss(nn.Module):
    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.box = FocalCIoULoss(gamma, reduction="none")

    def forward(self, predictions: Predictions, targets: Tensor) -> dict[str, Tensor]:
        images, labels, boxes = _unpack(targets, predictions)
        cell, box, score = assign(predictions, images, labels, boxes)
        total = score.sum().clamp(min=1)

        # Cross-entropy is softplus(logit) - target x logit, and nearly every target is 0.
        class_logits = predictions.class_logits.flatten(0, 1).to(predictions.dtype)
        class_loss = (
            F.softplus(class_logits).sum() - (score * class_logits[cell, labels[box]]).sum()
        )

        centres, strides = (table[cell % len(table)] for table in predictions.anchors())
        logits, truth = predictions.box_logits.flatten(0, 1)[cell].to(predictions.dtype), boxes[box]
        box_loss = self.box(decode_boxes(logits, centres, strides), truth)
        distances = torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], dim=1) / strides
        return {
            "box": BOX_GAIN * (score * box_loss).sum() / total,
            "cls": CLASS_GAIN * class_loss / total,
            "dfl": DFL_GAIN * (score * _distribution_focal_loss(logits, distances)).sum() / total,
        }


def _distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy against the two bins around each distance, averaged over the four sides."""
    distances = distances.clamp(0, BINS - 1.01).unsqueeze(2)
    shares = (1 - (torch.arange(BINS, device=logits.device) - distances).abs()).clamp(min=0)
    return -(shares * logits.unflatten(1, (4, BINS)).log_softmax(2)).sum(2).mean(1)


def _unpack(targets: Tensor, predictions: Predictions) -> tuple[Tensor, Tensor, Tensor]:
    """Images, labels and boxes of the rows that are not padding."""
    if targets.dim() != 2 or targets.shape[1] != 6:
        raise ValueError(
            "Targets must be (T, 6) rows of image index, class, x1, y1, x2, y2, "
            f"not {tuple(targets.shape)}."
        )
    batch, _, classes = predictions.class_logits.shape
    targets = targets.to(predictions.class_logits.device, predictions.dtype)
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
