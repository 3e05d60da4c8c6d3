"""Random forwards, with shared layers, aliases and in-place updates, keep their numbers."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.integrations.helpers import accelerated_copy, assert_agree, step, with_random_norms
from tests.ops.helpers import random_map

STATEMENTS = [
    *["{new} = F.silu(m.norms[{i}](m.convs[{j}]({a})))"] * 6,
    *["{new} = m.norms[{i}](m.convs[{j}]({a}))"] * 3,
    *["{new} = m.merge(torch.cat([{a}, {b}], 1))"] * 3,
    "{new} = m.norms[{i}]({a})",
    "{new} = {a} + F.hardswish(m.norms[{i}](m.convs[{j}]({a})))",
    "{new} = {a} + {b}",
    "{new} = {a}; {new} += {b}",
    "{new} = {a}.mul_(0.5)",
    "{new} = F.silu({a})",
    "{new} = F.leaky_relu({a}, 0.5, True)",
    "p, {new} = F.silu(m.wide_norm(m.wide({a}))).chunk(2, 1); {new} = m.merge3("
    "torch.cat([p, {new}, {new} + F.silu(m.norms[{i}](m.convs[{j}]({new})))], dim=1))",
]


def random_block(seed):
    draw, lines = random.Random(seed), ["def forward(m, v0):"]
    for count in range(1, draw.randint(4, 9)):
        a, b = (f"v{max(0, count - 1 - draw.choice(back))}" for back in ([0, 0, 1], [0, 1, 1, 2]))
        picks = {"i": draw.randrange(3), "j": draw.randrange(3), "a": a, "b": b}
        lines.append("    " + draw.choice(STATEMENTS).format(new=f"v{count}", **picks))
    source, scope = "\n".join([*lines, f"    return v{count} + v0"]), {"torch": torch, "F": F}
    exec(source, scope)
    block = type("Block", (nn.Module,), {"forward": scope["forward"], "source": source})()
    block.convs = nn.ModuleList(nn.Conv2d(4, 4, k, 1, k // 2, bias=False) for k in (1, 3, 3))
    block.norms = nn.ModuleList(nn.BatchNorm2d(4, momentum=0.5) for _ in range(3))
    block.wide, block.wide_norm = nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8)
    block.merge, block.merge3 = nn.Conv2d(8, 4, 1), nn.Conv2d(12, 4, 1)
    return with_random_norms(block)


@pytest.mark.parametrize(("first", "backend"), [(0, "fused"), (100, "fused"), (200, "auto")])
def test_random_forwards(any_device, first, backend):
    descriptions = []
    for seed in range(first, first + 100):
        model = random_block(seed).to(any_device).train(seed % 3 > 0)
        x = random_map((2, 4, 7, 8), any_device, layout=["NCHW", "channels-last"][seed % 2])
        fast, report = accelerated_copy(model)
        try:
            expected = step(model, x)
        except RuntimeError:  # it overwrites a map that autograd needs
            continue
        print(model.source)
        assert_agree(step(fast, x, backend=backend), expected)
        descriptions += report.fused.values()
    assert len(descriptions) > 60
    assert min(sum(word in d for d in descriptions) for word in ("residual", "concatenation")) > 10
