"""Forward, loss and backward. It reads nothing on the host, so a CUDA graph can hold it."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.func import functional_call

from rsfast.models import DetectionModel
from rsfast.nn import ConvBNAct
from rsfast.training.tuning import timing_convolutions


class Gradients:
    """Fills each parameter's `grad`, whose memory stays the same, and returns the three losses."""

    def __init__(self, model: DetectionModel, dtype: torch.dtype, scaler: torch.GradScaler) -> None:
        self.model, self.dtype, self.scaler = model, dtype, scaler
        self.parameters = dict(model.named_parameters())
        self.gradients = [torch.zeros_like(p) for p in self.parameters.values()]
        for parameter, gradient in zip(self.parameters.values(), self.gradients, strict=True):
            parameter.grad = gradient
        # On a GPU, autocast would cast each weight and its gradient in a launch of their own.
        self.lowered = {
            f"{name}.conv.weight": torch.empty_like(block.conv.weight, dtype=dtype, requires_grad=True)
            for name, block in model.named_modules()
            if isinstance(block, ConvBNAct) and dtype is not torch.float32 and not block.conv.weight.is_cpu
        }

    @timing_convolutions()
    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        _copy_together(list(self.lowered.values()), [self.parameters[n] for n in self.lowered])
        kind, low = "cpu" if images.is_cpu else "cuda", self.dtype is not torch.float32
        with torch.autocast(kind, self.dtype if low else None, low, cache_enabled=False):
            found = functional_call(self.model, self.lowered, (images, targets), tie_weights=False)
        losses = torch.stack(list(found.values()))
        leaves = list((self.parameters | self.lowered).values())
        _copy_together(self.gradients, torch.autograd.grad(self.scaler.scale(losses.sum()), leaves))
        return losses.detach()


@torch.no_grad()
def _copy_together(destinations: list[Tensor], sources: list[Tensor] | tuple[Tensor, ...]) -> None:
    """torch copies a list in one launch only if it has one dtype, and each pair one layout."""
    groups = defaultdict(list)
    for to, source in zip(destinations, sources, strict=True):
        alike = to.squeeze().stride() == source.squeeze().stride()
        groups[source.dtype, alike].append((to, source))
    for pairs in groups.values():
        torch._foreach_copy_(*zip(*pairs, strict=True))
