"""The detectors' targets: (T, 6) rows of image index, class, x1, y1, x2, y2."""

import torch
from torch import Tensor


def placed(targets: Tensor, logits: Tensor, classes: int) -> Tensor:
    """On the logits' device, in float32 at least."""
    if targets.dim() != 2 or targets.shape[1] != 6:
        raise ValueError(
            "Targets must be (T, 6) rows of image index, class, x1, y1, x2, y2, "
            f"not {tuple(targets.shape)}."
        )
    if targets.is_cpu and logits.is_cuda:  # here a bad row can still be named
        unpack(targets, len(logits), classes)
    return targets.detach().to(logits.device, torch.promote_types(logits.dtype, torch.float32))


def unpack(targets: Tensor, batch: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Images, labels and boxes of the rows that are not padding. A bad row is an error."""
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


def refuse_unsound(unsound: Tensor, targets: Tensor, batch: int, classes: int) -> None:
    """Given a kernel's count of bad rows. On a GPU it reads nothing on the host."""
    if targets.is_cuda:
        torch._assert_async(unsound == 0, "A target has a bad image index, class or box.")
    elif unsound:
        unpack(targets, batch, classes)  # which names the row
