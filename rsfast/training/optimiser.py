"""Muon for the matrices between maps, and AdamW for the other parameters.

Muon (Jordan et al., 2024) steps along a matrix's momentum with its singular values levelled.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rsfast.models import DetectionModel
from rsfast.ops.products import multiply

MOMENTUM, WEIGHT_DECAY = 0.9, 0.05
UPDATE_SIZE = 0.2  # the root mean square of AdamW's updates, so that one rate serves both
NARROWEST, MOST_ROWS = 16, 128  # of a matrix for Muon, and of a block that is levelled alone
# Five rounds of x <- a x + b x^3 + c x^5 take any singular value over 0.002 to about 1.
ROUNDS, (A, B, C) = 5, (3.4445, -4.7750, 2.0315)


class Optimiser(torch.optim.AdamW):
    """Each group's `peak_lr` is for a schedule to scale. Both kinds of state have `exp_avg`."""

    def __init__(self, model: DetectionModel) -> None:
        outputs = {p for layer in model.last_layers().values() for p in layer.parameters()}
        groups: dict[tuple[float, bool, bool], list[nn.Parameter]] = defaultdict(list)
        for parameters, rate in model.learning_rates():
            for p in parameters:
                is_wide = p.dim() > 1 and min(p.shape[:2]) >= NARROWEST
                groups[rate, p.dim() > 1, is_wide and p not in outputs].append(p)
        super().__init__(
            [
                {
                    "params": own,
                    "peak_lr": rate,
                    "weight_decay": WEIGHT_DECAY * decays,
                    "muon": muon,
                }
                for (rate, decays, muon), own in groups.items()
            ],
            fused=True,
        )
        self._step_supports_amp_scaling = False  # so GradScaler skips the whole of a step

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group["muon"]:
                self._muon_step(group)

    def restore(self, parameters: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
        """From tensors named as `exp_avg/neck.fine.weight`. Muon can go on from AdamW's state."""
        by_muon = {p for group in self.param_groups if group["muon"] for p in group["params"]}
        for name, p in parameters.items():
            if f"exp_avg/{name}" not in stored:  # under loss scaling, every step may be skipped
                continue
            state = self.state[p]
            for key in ["exp_avg"] if p in by_muon else ["exp_avg", "exp_avg_sq"]:
                state[key] = torch.empty_like(p).copy_(stored[f"{key}/{name}"])  # in its layout
            if p not in by_muon:
                state["step"] = stored[f"step/{name}"].to(p.device, copy=True)

    def _muon_step(self, group: dict[str, Any]) -> None:
        parameters, rate = group["params"], group["lr"]
        for p in parameters:
            if not self.state[p]:
                self.state[p]["exp_avg"] = torch.zeros_like(p)
        momenta = [self.state[p]["exp_avg"] for p in parameters]
        gradients = [p.grad for p in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        ahead = [_blocks(t) for t in torch._foreach_lerp(gradients, momenta, MOMENTUM)]  # Nesterov
        with _exact_products():
            for p, x, leveller in zip(parameters, ahead, levellers(ahead), strict=True):
                size = rate * UPDATE_SIZE * math.sqrt(max(x.shape[1:]))
                multiply(leveller, x, _blocks(p), 1 - rate * group["weight_decay"], -size)


def levellers(stacks: Sequence[Tensor]) -> list[Tensor]:
    """For each X of (blocks, rows, columns), the Q for which Q X has singular values near 1.

    The rounds need only X X^T. That is small, and alike for layers of any length.
    """
    alike: dict[int, list[int]] = defaultdict(list)
    found: dict[int, Tensor] = {}
    for index, x in enumerate(stacks):
        alike[x.shape[1]].append(index)
    for indices in alike.values():
        gram = torch.cat([multiply(stacks[i], stacks[i].mT) for i in indices])
        trace = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp(min=1e-24)
        gram, q = gram / trace, None
        for done in range(1, ROUNDS + 1):
            factor = multiply(gram, gram, gram.clone(), B, C)
            factor.diagonal(dim1=1, dim2=2).add_(A)
            q = factor * trace.rsqrt() if q is None else multiply(factor, q)
            if done < ROUNDS:
                gram = multiply(multiply(factor, gram), factor)
        assert q is not None
        found |= zip(indices, q.split([len(stacks[i]) for i in indices]), strict=True)
    return [found[index] for index in range(len(stacks))]


def _blocks(t: Tensor) -> Tensor:
    """A view as (blocks, rows, columns), with the columns in the order of their memory."""
    rows = next(n for n in range(min(len(t), MOST_ROWS), 0, -1) if len(t) % n == 0)
    return (t if t.is_contiguous() else t.movedim(1, -1)).view(len(t) // rows, rows, -1)


@contextmanager
def _exact_products() -> Iterator[None]:
    """The rounds magnify an error in X X^T 200,000 times, which TF32 would not survive."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
