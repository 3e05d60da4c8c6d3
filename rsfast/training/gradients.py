"""Forward, loss and backward. It reads nothing on the host, so a CUDA graph can hold it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.func import functional_call

from rsfast.models import DetectionModel
from rsfast.nn import EMA, PFEM
from rsfast.ops.tuning import timing_convolutions

ALIGNMENT = 16  # elements


class Gradients:
    """Fills each parameter's `grad`, whose memory stays the same, and returns the three losses."""

    def __init__(self, model: DetectionModel, dtype: torch.dtype, scaler: torch.GradScaler) -> None:
        self.model, self.dtype, self.scaler = model, dtype, scaler
        self.parameters = dict(model.named_parameters())
        self.flat, self.gradients = in_one_buffer(list(self.parameters.values()))
        for parameter, gradient in zip(self.parameters.values(), self.gradients, strict=True):
            parameter.grad = gradient
        # On a GPU, autocast would cast each weight and each gradient in a launch of its own.
        self.lowered = {
            name: torch.empty_like(parameter, dtype=dtype, requires_grad=True)
            for name, parameter in _library_parameters(model)
            if dtype is not torch.float32 and not parameter.is_cpu
        }

    @timing_convolutions()
    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        _copy_together(list(self.lowered.values()), [self.parameters[n] for n in self.lowered])
        kind, low = "cuda" if images.is_cuda else "cpu", self.dtype is not torch.float32
        with torch.autocast(kind, self.dtype if low else None, low, cache_enabled=False):
            found = functional_call(self.model, self.lowered, (images, targets), tie_weights=False)
        losses = torch.stack(list(found.values()))
        leaves = list((self.parameters | self.lowered).values())
        _copy_together(self.gradients, torch.autograd.grad(self.scaler.scale(losses.sum()), leaves))
        return losses.detach()


def in_one_buffer(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Zeros, and views of them that are laid out as these dense tensors are."""
    starts = [0, *accumulate(t.numel() + -t.numel() % ALIGNMENT for t in tensors)]
    flat = tensors[0].new_zeros(starts[-1])
    return flat, [
        flat.as_strided(t.shape, t.stride(), at) for t, at in zip(tensors, starts, strict=False)
    ]


def _library_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those that cuDNN and cuBLAS read. rsfast's own kernels take float32 as it is."""
    for path, block in model.named_modules():
        for name, layer in block.named_children():
            in_kernel = isinstance(block, EMA) or (isinstance(block, PFEM) and layer is block.gate)
            if isinstance(layer, nn.Conv2d | nn.Linear) and not in_kernel:
                yield from layer.named_parameters(f"{path}.{name}")


@torch.no_grad()
def _copy_together(destinations: list[Tensor], sources: Sequence[Tensor]) -> None:
    """torch copies a list in one launch only if it has one dtype, and each pair one layout."""
    groups = defaultdict(list)
    for to, source in zip(destinations, sources, strict=True):
        alike = to.squeeze().stride() == source.squeeze().stride()
        groups[source.dtype, alike].append((to, source))
    for pairs in groups.values():
        torch._foreach_copy_([to for to, _ in pairs], [source for _, source in pairs])
