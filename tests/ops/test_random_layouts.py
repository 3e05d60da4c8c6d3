"""Seeded random sizes and strides, for the input and for the gradient that comes back."""

import copy
import random

import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import randomise, relative_error
from rsfast.nn import EMA, MHSA, PFEM, ConvBNAct
from tests.ops.helpers import every_block


def random_view(shape, rng, device):
    """Any order of the dimensions in memory, with gaps and steps."""
    order = rng.choice([[0, 1, 2, 3], [0, 2, 3, 1], rng.sample(range(4), 4)])
    steps = [rng.choice([1, 1, 1, 1, 2]) for _ in shape]
    sizes = [n * step + rng.choice([0, 0, 0, 3]) for n, step in zip(shape, steps, strict=True)]
    whole = torch.empty_permuted(sizes, order, device=device).normal_()
    return whole[tuple(slice(0, n * step, step) for n, step in zip(shape, steps, strict=True))]


@every_block
@pytest.mark.parametrize("seed", range(12))
def test_output_and_input_gradient(native_device, name, seed):
    rng = random.Random(seed)
    for _ in range(10):
        parts, width = rng.choice([1, 2, 4, 8]), rng.choice([1, 2, 3, 4, 5, 8, 17])
        channels, sides = parts * width, [1, 1, 2, 3, 4, 7, 16, 17, 35]
        shape = (rng.randint(3, 4), channels, rng.choice(sides), rng.choice(sides))
        module = {
            "EMA": EMA(channels, factor=parts),
            "MHSA": MHSA(channels, parts),
            "PFEM": PFEM(channels),
            "ConvBNAct": ConvBNAct(channels, channels, 1 + 2 * (width % 2)),
        }[name]
        module = randomise(module).to(native_device).train(rng.random() < 0.7)
        x, dy = (random_view(shape, rng, native_device) for _ in range(2))
        # The oracle gets dense tensors: torch's batch norm misreads some strides at a width of 1.
        dense = [
            t.to(torch.float64, memory_format=torch.contiguous_format)
            for t in (x.requires_grad_(), dy)
        ]
        with rsfast.use_backend("reference"):
            exact = copy.deepcopy(module).double()(dense[0])
        found = module(x)
        gradients = [torch.autograd.grad(y, x, d)[0] for y, d in ((found, dy), (exact, dense[1]))]
        worst = max(relative_error(found.detach(), exact.detach()), relative_error(*gradients))
        assert worst < 1e-4, (shape, parts, x.stride(), dy.stride())
        assert gradients[0].isfinite().all()
