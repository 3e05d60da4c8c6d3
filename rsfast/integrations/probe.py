"""Runs a block and its fused form on the same random input, and compares all that they compute."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rsfast.integrations.report import PassedOver
from rsfast.ops import use_backend
from rsfast.ops.devices import seeded

Form = Callable[..., Tensor]  # (block, *inputs)

TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}


@contextmanager
def probing(device: torch.device) -> Iterator[None]:
    """Whatever modes the caller is in. Its random state is left as it was."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.device("cpu"),
        use_backend("auto"),
        seeded(0),
    ):
        yield


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    return all(
        a.shape == b.shape
        and bool((a - b).double().norm() <= tolerance * (b.double().norm() + tolerance**0.5))
        for a, b in zip(found, expected, strict=True)
    )


def computes_the_same(
    block: nn.Module,
    as_written: Form,
    fused: Form,
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype = torch.float32,
    scale: float = 3.0,  # past the activations' bends
) -> bool:
    """Outputs, gradients and buffers, in training and in evaluation, with random parameters."""
    for training in (True, False):
        ours = _results(block, fused, training, shapes, dtype, scale)
        try:
            theirs = _results(block, as_written, training, shapes, dtype, scale)
        except Exception as error:  # anyone's code
            raise PassedOver(f"it fails on a probe input ({type(error).__name__})") from None
        if not agree(theirs, ours, TOLERANCES[dtype]):
            return False
    return True


def _results(
    block: nn.Module,
    form: Form,
    training: bool,
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    scale: float,
) -> list[Any]:
    with probing(torch.device("cpu")):
        copy = _random_copy(block, training, dtype)
        inputs = [(scale * torch.randn(shape, dtype=dtype)).requires_grad_() for shape in shapes]
        output = form(copy, *(x.clone() for x in inputs))  # which it may overwrite
        leaves = [*inputs, *copy.parameters()]
        upstream = torch.randn(output.shape, dtype=dtype)
        gradients = torch.autograd.grad(output, leaves, upstream, materialize_grads=True)
        return [output.detach(), *gradients, *copy.buffers()]


def _random_copy(layer: Any, training: bool, dtype: torch.dtype) -> Any:
    """On the CPU, with no hooks. A deep copy would take along whatever the hooks hold."""

    def drawn(t: Tensor | None, least: float) -> Any:
        if t is None:
            return None
        if not t.is_floating_point():
            return torch.ones(t.shape, dtype=t.dtype)
        inputs = max(1, math.prod(t.shape[1:]))  # a wide layer would otherwise saturate the next
        return torch.empty(t.shape, dtype=dtype).uniform_(least, 2) / inputs**0.5

    copy = object.__new__(layer.__class__)
    vars(copy).update(vars(layer))
    nn.Module.__init__(copy)
    copy.training = training
    for name, t in layer._parameters.items():
        copy._parameters[name] = None if t is None else nn.Parameter(drawn(t, -2))
    copy._buffers.update({name: drawn(t, 0.5) for name, t in layer._buffers.items()})
    for name, inner in layer._modules.items():
        copy._modules[name] = None if inner is None else _random_copy(inner, training, dtype)
    return copy
