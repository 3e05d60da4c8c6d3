"""The forward of an accelerated block. At each call it takes a fused form, or the block's own."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from rsfast.integrations.assumptions import Assumptions


class Fusion(NamedTuple):
    description: str
    assumptions: Assumptions
    inputs: int
    run: Callable[..., Any]  # (layers, *inputs)
    takes: Callable[[Tensor], bool] | None = None  # this first input


def choosing_forward(original: Callable[..., Any], fusions: Sequence[Fusion]) -> Callable[..., Any]:
    """The first of the fusions that applies."""

    def forward(self: nn.Module, *inputs: Any, **options: Any) -> Any:
        if not (torch.compiler.is_compiling() or options) and _runs_unobserved(inputs):
            for _, assumptions, count, run, takes in fusions:
                applies = len(inputs) == count and (takes is None or takes(inputs[0]))
                if applies and (layers := assumptions.layers_of(self, inputs)):
                    return run(layers, *inputs)
        return original(self, *inputs, **options)

    forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return forward


def _runs_unobserved(inputs: Sequence[Any]) -> bool:
    """Tracers, tensor subclasses and global hooks expect to see every layer called."""
    for x in inputs:
        if type(x) is not Tensor:
            return False
    return not (torch._C._is_tracing() or _has_any_global_hook())
