"""Non-maximum suppression, on the boxes' device."""

import torch
from torch import Tensor

from rsfast.ops.backend import use_kernel
from rsfast.ops.checks import check_tensors
from rsfast.ops.kernels import shared_kernels
from rsfast.ops.nms import reference

KEPT = 2  # kKept in csrc/common/nms.h


def nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Indices of the x1, y1, x2, y2 boxes that are kept, best first, ties in input order.

    A box is dropped if its IoU with a better, kept box of the same label exceeds the threshold.
    """
    if boxes.dim() != 2 or boxes.shape[1] != 4:
        raise ValueError(f"NMS expects (N, 4) boxes, not {tuple(boxes.shape)}.")
    check_tensors("NMS", boxes, (scores, labels), [boxes.shape[:1]] * 2)
    by_score = scores.argsort(descending=True, stable=True)
    grouped_labels, ranks = labels.long()[by_score].sort(stable=True)
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    grouped = boxes.detach().to(dtype)[by_score[ranks]].contiguous()
    if use_kernel(grouped, "cuda"):
        firsts = torch.searchsorted(grouped_labels, grouped_labels)
        verdicts, (kernels, place) = ranks.new_zeros(len(ranks) + 1), shared_kernels(grouped)
        with torch.cuda.device_of(grouped):
            kernels.suppress_overlaps(grouped, firsts, iou_threshold, verdicts, place)
        kept = verdicts[:-1] == KEPT
    else:
        kept = reference.suppress_overlaps(grouped.cpu(), grouped_labels.cpu(), iou_threshold)
        kept = kept.to(ranks.device)
    return by_score[torch.empty_like(kept).scatter_(0, ranks, kept)]
