"""Muon's directions (Jordan et al., 2024): a matrix's momentum, its singular values levelled."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.graphs import Capture
from rsfast.ops.products import multiply

MOMENTUM = 0.9
UPDATE_SIZE = 0.2  # the root mean square of AdamW's updates, so that one rate serves both
MOST_ROWS = 128  # of a block that is levelled alone
# Five rounds of x <- a x + b x^3 + c x^5 take any singular value over 0.002 to about 1.
ROUNDS, (A, B, C) = 5, (3.4445, -4.7750, 2.0315)


class Directions:
    """`update` moves the momenta, and fills `found`, which has a tensor like each parameter.

    With `capture`, later updates replay a graph, so gradients and momenta must keep their memory.
    """

    def __init__(self, parameters: Sequence[Tensor], capture: Capture | None = None) -> None:
        self.parameters, self.capture = parameters, capture
        self.stacks, self.ahead = _stacked_like(parameters)
        self.levelled, self.found = _stacked_like(parameters)
        self.replay: Callable[[], Tensor] | None = None

    def update(self, momenta: list[Tensor]) -> None:
        if self.replay is not None:
            self.replay()
            return
        self._compute(momenta)
        if self.capture is not None:
            self.replay = self.capture(partial(self._compute, momenta))

    def _compute(self, momenta: list[Tensor]) -> Tensor:
        gradients: list[Any] = [p.grad for p in self.parameters]
        ahead = list(self.ahead.values())
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_copy_(ahead, gradients)
        torch._foreach_lerp_(ahead, momenta, MOMENTUM)  # Nesterov
        with _exact_products():
            for x, q, out in zip(self.stacks, levellers(self.stacks), self.levelled, strict=True):
                multiply(q, x, out, 0, UPDATE_SIZE * math.sqrt(max(x.shape[1:])))
        return out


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


def _stacked_like(tensors: Sequence[Tensor]) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """A (blocks, rows, columns) stack for each shape of block, and each tensor's place in one.

    A place is laid out as its tensor is, so columns are in the order of their memory.
    """
    alike: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    for t in tensors:
        rows = next(n for n in range(min(len(t), MOST_ROWS), 0, -1) if len(t) % n == 0)
        alike[rows, t.numel() // len(t)].append(t)
    stacks, places = [], {}
    for shape, own in alike.items():
        flat = own[0].new_empty(sum(sizes := [t.numel() for t in own]))
        stacks.append(flat.view(-1, *shape))
        for t, part in zip(own, flat.split(sizes), strict=True):
            places[t] = part.as_strided(t.shape, t.stride())
    return stacks, {t: places[t] for t in tensors}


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
