"""The multibox loss and its matching by their formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rsfast.ops.multibox_loss.predictions import encode
from rsfast.ops.targets import unpack

LEAST_IOU = 0.5
PAIRS_AT_ONCE = 1 << 20  # of a box and a prior, which bounds the memory


def multibox_loss(
    offsets: Tensor, logits: Tensor, priors: Tensor, targets: Tensor, gamma: float, negatives: int
) -> Tensor:
    """With 0 `negatives`, all background priors count."""
    images, labels, boxes = unpack(targets, len(logits), logits.shape[2] - 1)
    owners = match(priors, images, boxes, len(logits))
    matched = owners >= 0
    wanted = encode(boxes[owners[matched]], priors.expand_as(offsets)[matched])
    box_loss = F.smooth_l1_loss(offsets[matched].to(wanted.dtype), wanted, reduction="sum")

    truths = F.pad(labels + 1, (1, 0))[owners + 1]
    entropy = -logits.to(wanted.dtype).log_softmax(2).gather(2, truths[..., None])[..., 0]
    losses = (-(-entropy).expm1()).clamp(min=1e-30) ** gamma * entropy
    if negatives and entropy.numel():
        losses = losses * _mined(entropy.detach(), matched, negatives)
    return torch.stack([box_loss, losses.sum()]) / matched.sum().clamp(min=1)


@torch.no_grad()
def match(priors: Tensor, images: Tensor, boxes: Tensor, batch: int) -> Tensor:
    """Each cell's index into the boxes, or -1. (batch, priors)."""
    # In float32 whatever the inputs are: the last bit decides between priors of equal area.
    priors, boxes, count = priors.float(), boxes.float(), len(priors)
    rows, everything = torch.arange(len(boxes), device=boxes.device), (1 << 31) - 1
    # A prior goes to the box with the largest key: the higher IoU, then the earlier row.
    keys, best = rows.new_zeros(batch * count), rows.new_full((batch * count,), -1)
    for some in rows.split(max(1, PAIRS_AT_ONCE // max(count, 1))) if count else ():
        ious = _ious(boxes[some], priors)
        box, prior = (ious >= LEAST_IOU).nonzero().unbind(1)
        key = (ious[box, prior].view(torch.int32).long() << 31) + (everything - some[box])
        keys.scatter_reduce_(0, images[some[box]] * count + prior, key, "amax")
        highest, prior = ious.max(1)
        best.scatter_reduce_(0, images[some] * count + prior, some.where(highest > 0, -1), "amax")
    by_overlap = (everything - (keys & everything)).where(keys > 0, -1)
    return best.where(best >= 0, by_overlap).view(batch, count)


def _ious(boxes: Tensor, priors: Tensor) -> Tensor:
    low = boxes[:, None, :2].maximum(priors[:, :2])
    shared = (boxes[:, None, 2:].minimum(priors[:, 2:]) - low).clamp(min=0).prod(2)
    areas = [(t[:, 2:] - t[:, :2]).prod(1) for t in (boxes, priors)]
    return (shared / (areas[0][:, None] + areas[1] - shared)).where(shared > 0, 0)


def _mined(entropy: Tensor, matched: Tensor, negatives: int) -> Tensor:
    """1 for the matches and the hardest of the rest. Ties share the places that are left."""
    entropy, matches = entropy.masked_fill(matched, -1), matched.sum(1, keepdim=True)
    # An image without a match still trains the background.
    wanted = (negatives * matches.clamp(min=1)).minimum(entropy.shape[1] - matches)
    cutoff = entropy.sort(1, descending=True).values.gather(1, (wanted - 1).clamp(min=0))
    harder, tied = entropy > cutoff, entropy == cutoff
    left = (wanted - harder.sum(1, keepdim=True)).to(entropy.dtype)
    return (matched | harder) + tied * left / tied.sum(1, keepdim=True).clamp(min=1)
