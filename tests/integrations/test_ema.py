"""Pasted copies of EMA: the published one is fused, and an altered one is left alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rsfast
from tests.integrations.helpers import PastedEMA, accelerated_copy, assert_unchanged_by_accelerate
from tests.ops.helpers import every_layout, random_map


@every_layout
@pytest.mark.parametrize(("channels", "factor"), [(12, 4), (64, 32), (5, 1), (4, 4), (256, 2)])
def test_the_published_one(any_device, launches, layout, channels, factor):
    model = nn.Sequential(PastedEMA(channels, factor)).to(any_device)
    x = random_map((2, channels, 5, 7), any_device, layout=layout)
    assert assert_unchanged_by_accelerate(model, x).fused == {"0": "EMA"}
    assert launches == ["ema", "ema_backward"] * 2
    assert accelerated_copy(model)[0](x).is_contiguous()


def altered(**methods):
    return type("EMA", (PastedEMA,), methods)(12)


def with_layers(model, **layers):
    for name, layer in layers.items():
        setattr(model, name, layer)
    return model


ALTERED = {
    "a residual": (altered(finish=lambda m, x, y: x + y), "differs"),
    "another gate": (altered(gate=lambda m, z: F.hardsigmoid(z)), "differs"),
    "a clamp": (altered(gate=lambda m, z: z.clamp(-15, 15).sigmoid()), "differs"),
    "an epsilon": (altered(gate=lambda m, z: z.sigmoid() + 1e-6), "differs"),
    "no gradient through the gate": (altered(gate=lambda m, z: z.detach().sigmoid()), "differs"),
    "dropout": (altered(finish=lambda m, x, y: F.dropout(y, 0.1, m.training)), "differs"),
    "in evaluation only": (altered(finish=lambda m, x, y: y if m.training else y * 2), "differs"),
    "on large maps only": (altered(finish=lambda m, x, y: y if x.size(2) < 99 else x), "branches"),
    "a learned scale that starts at 1": (
        with_layers(altered(finish=lambda m, x, y: y * m.s), s=nn.Parameter(torch.ones(1))),
        "differs",
    ),
    "softmax over another axis": (with_layers(PastedEMA(12), softmax=nn.Softmax(1)), "differs"),
    "a maximum": (with_layers(PastedEMA(12), agp=nn.AdaptiveMaxPool2d(1)), "its layers are not"),
    "a 5x5": (with_layers(PastedEMA(12), conv3x3=nn.Conv2d(3, 3, 5, 1, 2)), "its layers are not"),
    "one norm group": (with_layers(PastedEMA(12), gn=nn.GroupNorm(1, 3)), "its layers are not"),
}


@pytest.mark.parametrize("name", ALTERED)
def test_an_altered_one(launches, name):
    model, reason = ALTERED[name]
    report = assert_unchanged_by_accelerate(model, torch.randn(2, 12, 5, 7), limit=0)
    assert (report.fused, launches) == ({}, [])
    assert reason in report.passed_over[""]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.softmax, "dim", 1),
        lambda m: setattr(m, "agp", nn.AdaptiveMaxPool2d(1)),
        lambda m: m.pool_h.register_forward_hook(lambda _m, _x, y: y * 2),
        lambda m: setattr(m.gn, "eps", 0.5),
    ],
)
def test_one_that_is_altered_afterwards(change):
    model, x = PastedEMA(12), torch.randn(2, 12, 5, 7)
    fast, before = accelerated_copy(model)[0], model(x)
    for module in (model, fast):
        change(module)
    assert not torch.allclose(model(x), before)
    torch.testing.assert_close(fast(x), model(x))


def test_rsfasts_own_modules_are_left_alone():
    report = rsfast.accelerate(nn.Sequential(rsfast.nn.EMA(32), rsfast.nn.C2f(32, 32)))
    assert (report.fused, list(report.passed_over)) == ({}, ["0", "1"])
