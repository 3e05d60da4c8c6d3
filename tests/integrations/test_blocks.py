"""What accelerate fuses and what it passes over. Either way the numbers stay."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rsfast
from rsfast.ops import norm_act
from tests.integrations.helpers import (
    accelerated_copy,
    assert_agree,
    assert_unchanged_by_accelerate,
    step,
    with_random_norms,
)
from tests.ops.helpers import every_layout, random_map

SHAPE, FLAG = (2, 6, 9, 8), True


def block(forward):
    """A class with this forward, and two convolutions, two norms and a ReLU for it to use."""
    layers = {
        "conv": nn.Conv2d(6, 6, 3, padding=1, bias=False),
        "bn": nn.BatchNorm2d(6),
        "conv2": nn.Conv2d(6, 6, 1),
        "bn2": nn.BatchNorm2d(6),
        "relu": nn.ReLU(inplace=True),
    }
    module = type("Block", (nn.Module,), {"forward": forward})()
    for name, layer in layers.items():
        module.add_module(name, layer)
    return module


@every_layout
@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (nn.SiLU(), "norm + silu"),
        (nn.ReLU(inplace=True), "norm + relu"),
        (nn.ReLU6(), "norm + relu6"),
        (nn.LeakyReLU(0.1), "norm + leaky_relu"),
        (nn.Hardswish(), "norm + hardswish"),
        (nn.Identity(), "norm"),
        (nn.Hardtanh(), "norm"),
        (nn.Mish(), "norm (not its Mish)"),
    ],
    ids=str,
)
def test_a_sequential(device, layout, activation, fused):
    layers = [nn.Conv2d(6, 8, 3, padding=1), nn.BatchNorm2d(8), activation]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 9 * 8, 3)).to(device)
    report = assert_unchanged_by_accelerate(model, random_map(SHAPE, device, layout=layout))
    assert (report.fused, report.passed_over) == ({"": f"convolution, {fused}"}, {})


def resnet(self, x):
    y = self.bn(self.conv(x))
    y += self.bn2(self.conv2(x))
    return self.relu(y)


def into_the_shortcut(self, x):
    alias = x
    x += self.bn(self.conv(x.clone()))
    return alias * 2


def in_place_statement(self, x):
    y = self.bn(self.conv(x))
    self.relu(y)
    return y


def input_overwritten_meanwhile(self, x):
    scratch = x.detach().clone()
    y = self.bn(scratch)
    scratch.data.add_(x.detach())
    return y.relu().detach() * x


def one_norm_twice(self, x):
    return self.bn(self.conv(x)) + self.bn(self.conv2(x))


def joined(self, x):
    parts = list(F.silu(self.bn(self.conv(x))).chunk(2, 1))
    return self.conv2(torch.cat(parts, 1))


def in_turn(x, layers):
    for layer in layers:
        x = layer(x)
    return x


def flagged(x):
    return x.relu() if FLAG else x


def by_device(self, x):
    y = self.bn(x)
    return y.relu() if y.device.type in {"cpu", "cuda"} and not x.is_mps else y


FORWARDS = {
    "a helper": (lambda m, x: in_turn(x, [m.conv, m.bn, m.relu]), "norm + relu"),
    "a branch on the device": (by_device, "norm + relu"),
    "functions": (lambda m, x: F.relu(m.bn(m.conv(x))), "norm + relu"),
    "a method": (lambda m, x: m.bn(m.conv(x)).relu(), "norm + relu"),
    "a slope": (lambda m, x: F.leaky_relu(m.bn(x), negative_slope=0.3), "norm + leaky_relu"),
    "residual last": (lambda m, x: x + F.silu(m.bn(m.conv(x))), "norm + silu + residual"),
    "residual first": (resnet, "norm + residual + relu, norm"),
    "a broadcast": (
        lambda m, x: (m.bn(m.conv(x)) + x.mean(1, True)).relu(),
        "norm + residual + relu",
    ),
    "a number": (lambda m, x: m.bn(m.conv(x)) + x.size(1), "norm + residual"),
    "a scaled sum": (lambda m, x: torch.add(m.bn(x), x, alpha=2), "norm"),
    "a sum with itself": (lambda m, x: (y := m.bn(x)) + y, "norm"),
    "two readers": (lambda m, x: ((y := m.bn(x)).relu(), y), "norm"),
    "two activations": (lambda m, x: F.silu(F.relu(m.bn(x))), "norm + relu"),
    "a parameter": (lambda m, x: m.bn(x).relu() * m.bn2.bias.view(-1, 1, 1), "norm + relu"),
    "dropout": (lambda m, x: F.dropout(m.bn(x).relu(), 0.5, m.training), "norm + relu"),
    "a sum into the shortcut": (into_the_shortcut, "norm"),
    "an activation as a statement": (in_place_statement, "norm"),
    "other work in between": (input_overwritten_meanwhile, "norm"),
    "one norm twice": (one_norm_twice, "norm, norm + residual"),
    "a concatenation": (joined, "norm + silu, concatenation"),
}


@pytest.mark.parametrize("backend", ["fused", "auto"])
@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_as_people_write_it(any_device, launches, name, backend):
    forward, fused = FORWARDS[name]
    x = random_map(SHAPE, any_device)
    report = assert_unchanged_by_accelerate(block(forward).to(any_device), x, backend=backend)
    assert report.fused[""].removeprefix("convolution, ") == fused
    if backend == "auto":
        assert launches == []  # the map is too small to repay one
    elif name not in ("a broadcast", "a number"):
        assert "norm_act_into" in launches


def keeps_its_map(self, x):
    self.seen = self.bn(x)
    return self.seen.relu()


def without_gradients(self, x):
    with torch.no_grad():
        y = self.bn(x)
    return y.relu() * x


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (keeps_its_map, "sets an attribute"),
        (without_gradients, "`with` or `try`"),
        (lambda m, x: m.bn(x).relu() if FLAG else x, "uses `FLAG`"),
        (lambda m, x: flagged(m.bn(x)), "uses `FLAG`"),
        (lambda m, x: m.bn(x).relu() if hasattr(flagged, "__name__") else x, "branches"),
        (lambda m, x: m.bn(x).relu() if x.to("meta").is_meta else x, "branches"),
        (lambda m, x: m.bn(x).relu() * (random.random() < 2), "uses `random`"),
        (lambda m, x: m.bn(x).relu() if x.shape[2] > 8 else x, "branches"),
        (lambda m, x: m.bn(x).relu() if torch.is_grad_enabled() else x, "branches"),
        (lambda m, x: m.bn(x).relu() if hasattr(x, "mask") else x, "branches"),
        (lambda m, x: m.bn(x).relu() if x.dtype is torch.float32 else x, "compares with `is`"),
        (lambda m, x: m.bn(x).relu() if x.dtype in {torch.float32} else x, "cannot be traced"),
        (lambda m, x: m.bn(x) if m.relu.__class__.__name__ == "ReLU" else x, "reads `__class__`"),
        (lambda m, x, seen=[]: m.bn(x).relu(), "default argument"),
        (torch.enable_grad()(lambda m, x: m.bn(x).relu()), "wrapped"),
    ],
)
def test_a_forward_that_a_graph_cannot_hold_is_left_alone(launches, forward, reason):
    report = assert_unchanged_by_accelerate(block(forward), torch.randn(SHAPE))
    assert (report.fused, launches) == ({}, [])
    assert reason in report.passed_over[""]


def where_it_is(self, x):
    y = self.bn(x).relu()
    return y if x.is_cpu else y[:, :2] if x.is_cuda else y[:, :4]


def test_each_device_takes_its_own_branch(any_device):
    model, report = accelerated_copy(block(where_it_is))
    assert report.fused == {"": "norm + relu"}
    for device in (any_device, torch.device("meta")):
        y = model.to(device)(torch.randn(SHAPE, device=device))
        assert y.shape[1] == {"cpu": 6, "cuda": 2, "meta": 4}[device.type]


@pytest.mark.parametrize("hooks_first", [True, False])
def test_a_map_that_a_layer_moves_is_asked_again(hooks_first):
    model = nn.Sequential(nn.MaxPool2d(1), block(where_it_is).to("meta"), nn.BatchNorm2d(4))
    model[2].to("meta")
    if not hooks_first:
        assert "" in rsfast.accelerate(model).fused
    model[0].register_forward_hook(lambda _layer, _x, y: y.to("meta"))
    if hooks_first:
        assert "" in rsfast.accelerate(model).fused
    assert model(torch.randn(SHAPE)).shape[1] == 4


class Halved(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) / 2


@pytest.mark.parametrize(
    ("norm", "reason"),
    [
        (Halved(6), "a Halved is not a plain BatchNorm2d"),
        (nn.SyncBatchNorm(6), "a SyncBatchNorm is not a plain BatchNorm2d"),
        (nn.BatchNorm2d(6, affine=False), "it has no weight and bias"),
    ],
)
def test_other_norms_are_called(launches, norm, reason):
    model = nn.Sequential(nn.Conv2d(6, 6, 1), norm, nn.SiLU())
    report = assert_unchanged_by_accelerate(model, torch.randn(SHAPE))
    assert (report.fused, report.passed_over, launches) == ({}, {"1": reason}, [])


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.Conv2d])
def test_the_probe_finds_a_class_that_was_patched(monkeypatch, kind):
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda m, x: forward(m, x) * 1.01)
    report = assert_unchanged_by_accelerate(block(resnet), torch.randn(SHAPE))
    assert "on a probe input" in report.passed_over[""]


def test_one_value_a_channel_is_still_an_error():
    model = accelerated_copy(block(resnet))[0]
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model(torch.randn(1, 6, 1, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": 2, "dilation": 2},
        {"groups": 3},
        {"stride": 2, "padding": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("norm", [{"momentum": None}, {"track_running_stats": False}], ids=str)
@pytest.mark.parametrize("backend", ["fused", "auto"])
def test_unusual_settings(always_kernels, options, norm, backend):
    model = nn.Sequential(nn.Conv2d(6, 6, 3, **options), nn.BatchNorm2d(6, **norm), nn.SiLU())
    assert assert_unchanged_by_accelerate(model, random_map(SHAPE, "cpu"), backend=backend).fused


@every_layout
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_eagers_format_and_dtype(any_device, layout, weights, autocast):
    model = with_random_norms(block(FORWARDS["residual last"][0]))
    model.to(any_device, memory_format=weights)
    x = random_map(SHAPE, any_device, layout=layout)
    with torch.autocast(any_device.type, torch.bfloat16, autocast), rsfast.use_backend("fused"):
        found, expected = accelerated_copy(model)[0](x), model(x)
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05, check_stride=True)


def test_the_default_back_end_fuses_large_maps(launches):
    model = nn.Sequential(
        nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()
    )
    assert_unchanged_by_accelerate(model, torch.randn(4, 16, 128, 128), backend="auto")
    assert launches.count("norm_act_backward") == 2
    launches.clear()
    assert_unchanged_by_accelerate(model, torch.randn(4, 16, 128, 128), backend="reference")
    assert launches == []


@pytest.mark.parametrize(
    ("library", "name", "norms"),
    [
        ("torchvision", "resnet18", 20),
        ("torchvision", "mobilenet_v3_small", 34),
        ("timm", "resnet18", 20),
        ("timm", "tf_efficientnet_lite0", 49),
    ],
)
def test_published_networks(any_device, launches, library, name, norms):
    package = pytest.importorskip(library)
    create = package.create_model if library == "timm" else package.models.get_model
    model, x = (
        with_random_norms(create(name)).to(any_device),
        random_map((3, 3, 64, 96), any_device),
    )
    fast, report = accelerated_copy(model)
    assert report.passed_over == {}
    found, expected = step(fast, x), step(model, x)
    assert launches.count("norm_act_into") == launches.count("norm_act_backward") == norms
    del found["gradients"], expected["gradients"]
    assert_agree(found, expected)


def test_the_gradients_of_resnet18(any_device, launches):
    """One ReLU input that rounds to the other side of 0 moves them by 1%, in eager PyTorch too.

    So eager's ReLUs are given the pattern that the fused ones had.
    """
    model = with_random_norms(pytest.importorskip("torchvision").models.resnet18()).to(any_device)
    fast, x, patterns = accelerated_copy(model)[0], random_map((3, 3, 64, 96), any_device), []

    def noting(*arguments, **options):
        y = norm_act(*arguments, **options)
        if options["activation"] == "relu":
            patterns.append(y > 0)
        return y

    with mock.patch("rsfast.ops.norm_act", noting):
        found = step(fast, x)
    assert len(patterns) == 17
    with mock.patch.object(nn.ReLU, "forward", lambda _, t: t * patterns.pop(0)):
        assert_agree(found, step(model.double(), x.double()))
