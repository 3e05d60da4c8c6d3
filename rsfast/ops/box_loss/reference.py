"""The IoU losses by their formulas."""

import math

import torch
from torch import Tensor

EPS = 1e-7  # torchvision's
WIOU_ALPHA, WIOU_DELTA = 1.9, 3.0  # its authors'


def iou_and_loss(pred: Tensor, target: Tensor, formula: str) -> tuple[Tensor, Tensor]:
    """The IoU and the unweighted loss of (..., 4) boxes, in float32 at least."""
    dtype = torch.promote_types(torch.promote_types(pred.dtype, target.dtype), torch.float32)
    ax1, ay1, ax2, ay2 = pred.to(dtype).unbind(-1)
    bx1, by1, bx2, by2 = target.to(dtype).unbind(-1)
    aw, ah, bw, bh = ax2 - ax1, ay2 - ay1, bx2 - bx1, by2 - by1
    overlap_w = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu()
    overlap_h = (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    intersection = overlap_w * overlap_h
    union = aw * ah + bw * bh - intersection
    iou = intersection / (union + EPS)
    if formula == "iou":
        return iou, 1 - iou

    hull_w, hull_h = ax2.maximum(bx2) - ax1.minimum(bx1), ay2.maximum(by2) - ay1.minimum(by1)
    if formula == "giou":
        hull = hull_w * hull_h  # where it is 0, the slope would be 1 / EPS
        return iou, 1 - iou + (hull - union).where(hull > 0, 0) / (hull.relu() + EPS)

    offset_x, offset_y = ((ax1 - bx1) + (ax2 - bx2)) / 2, ((ay1 - by1) + (ay2 - by2)) / 2
    spread = offset_x**2 + offset_y**2
    if formula == "siou":
        angle = 2 * (offset_x * offset_y).abs() / (spread + EPS)
        costs = _siou(angle, offset_x, hull_w, aw, bw) + _siou(angle, offset_y, hull_h, ah, bh)
        return iou, 1 - iou + costs / 2

    diagonal = hull_w**2 + hull_h**2 + EPS
    if formula == "diou":
        return iou, 1 - iou + spread / diagonal
    if formula == "ciou":
        v = 4 / math.pi**2 * (_aspect_angle(aw, ah) - _aspect_angle(bw, bh)) ** 2
        alpha = (v / (1 - iou + v + EPS)).detach()
        return iou, 1 - iou + spread / diagonal + alpha * v
    # WIoU. Only boxes with swapped corners reach the limit.
    return iou, (1 - iou) * (spread / diagonal.detach()).clamp(max=1.1).exp()


def box_loss(
    pred: Tensor, target: Tensor, mean: Tensor | None, formula: str, gamma: float, hard: bool
) -> Tensor:
    """`mean` is WIoU's mean of 1 - IoU."""
    iou, loss = iou_and_loss(pred, target, formula)
    # The weight counts as a constant: its slope is infinite at IoU 1.
    base = (1 - iou if hard else iou).detach()
    base = (base if mean is None else base / (mean + EPS)).clamp(min=0)
    if formula == "wiou-v3":
        return base / WIOU_DELTA * WIOU_ALPHA ** (WIOU_DELTA - base) * loss
    return base**gamma * loss


def _aspect_angle(w: Tensor, h: Tensor) -> Tensor:
    """atan(w / h), also where h is 0. A point has the angle 0, and no gradient."""
    point = (w == 0) & (h == 0)
    flip = torch.where(h < 0, -1.0, 1.0)
    return torch.atan2(torch.where(point, 0.0, w * flip), torch.where(point, 1.0, h * flip))


def _siou(angle: Tensor, offset: Tensor, hull: Tensor, size: Tensor, other_size: Tensor) -> Tensor:
    """Its distance cost plus its shape cost, along one axis."""
    distance = 1 - ((angle - 2) * (offset / hull.clamp(min=EPS)) ** 2).exp()
    misfit = (size - other_size).abs() / size.maximum(other_size).clamp(min=EPS)
    return distance + (1 - (-misfit).exp()) ** 4
