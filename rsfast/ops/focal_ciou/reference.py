"""Focal-CIoU by its formula."""

import math

import torch
from torch import Tensor

EPS = 1e-7  # torchvision's


def iou_and_ciou_loss(pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and 1 - CIoU of (..., 4) boxes, in float32 at least. alpha counts as a constant."""
    dtype = torch.promote_types(torch.promote_types(pred.dtype, target.dtype), torch.float32)
    ax1, ay1, ax2, ay2 = pred.to(dtype).unbind(-1)
    bx1, by1, bx2, by2 = target.to(dtype).unbind(-1)
    aw, ah, bw, bh = ax2 - ax1, ay2 - ay1, bx2 - bx1, by2 - by1
    overlap_w = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu()
    overlap_h = (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    intersection = overlap_w * overlap_h
    iou = intersection / (aw * ah + bw * bh - intersection + EPS)
    hull_w, hull_h = ax2.maximum(bx2) - ax1.minimum(bx1), ay2.maximum(by2) - ay1.minimum(by1)
    offset_x, offset_y = ((ax1 - bx1) + (ax2 - bx2)) / 2, ((ay1 - by1) + (ay2 - by2)) / 2
    distance = (offset_x**2 + offset_y**2) / (hull_w**2 + hull_h**2 + EPS)
    v = 4 / math.pi**2 * (_aspect_angle(aw, ah) - _aspect_angle(bw, bh)) ** 2
    alpha = (v / (1 - iou + v + EPS)).detach()
    return iou, 1 - iou + distance + alpha * v


def focal_ciou(pred: Tensor, target: Tensor, gamma: float, hard: bool) -> Tensor:
    iou, ciou_loss = iou_and_ciou_loss(pred, target)
    # The weight is a constant too: its slope is infinite at IoU 1.
    return (1 - iou if hard else iou).detach().clamp(min=0) ** gamma * ciou_loss


def _aspect_angle(w: Tensor, h: Tensor) -> Tensor:
    """atan(w / h), also where h is 0. A point has the angle 0, and no gradient."""
    point = (w == 0) & (h == 0)
    flip = torch.where(h < 0, -1.0, 1.0)
    return torch.atan2(torch.where(point, 0.0, w * flip), torch.where(point, 1.0, h * flip))
