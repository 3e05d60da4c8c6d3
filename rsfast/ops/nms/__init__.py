"""Non-maximum suppression. It runs on the CPU, wherever the boxes are."""

import torch
from torch import Tensor

from rsfast.ops.backend import use_kernel
from rsfast.ops.checks import check_tensors
from rsfast.ops.kernels import cpu_kernels
from rsfast.ops.nms import reference


def nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Indices of the x1, y1, x2, y2 boxes that are kept, best first, ties in input order.

    A box is dropped if its IoU with a better, kept box of the same label exceeds the threshold.
    """
    if boxes.dim() != 2 or boxes.shape[1] != 4:
        raise ValueError(f"NMS expects (N, 4) boxes, not {tuple(boxes.shape)}.")
    check_tensors("NMS", boxes, (scores, labels), [boxes.shape[:1]] * 2)
    by_score = scores.cpu().argsort(descending=True, stable=True)
    grouped_labels, ranks = labels.cpu().long()[by_score].sort(stable=True)
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    grouped = boxes.detach().to("cpu", dtype)[by_score[ranks]].contiguous()
    if use_kernel(grouped, "cuda"):
        kept = torch.empty_like(ranks)
        kept = kept[: cpu_kernels().suppress_overlaps(grouped, grouped_labels, iou_threshold, kept)]
    else:
        kept = reference.suppress_overlaps(grouped, grouped_labels, iou_threshold)
    return by_score[ranks[kept].sort().values].to(boxes.device)
