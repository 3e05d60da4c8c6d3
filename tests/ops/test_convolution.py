"""The reference back end calls torch's own layer, which is the oracle."""

import random

import pytest
import torch
from torch import nn

import rsfast
from rsfast.diagnostics.accuracy import errors, randomise, results
from rsfast.ops import convolution, kernels
from rsfast.ops.convolution import choice
from tests.ops.conftest import on_kernels
from tests.ops.helpers import Call, assert_accurate, assert_same_results, every_layout, random_map

every_kind = pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (3, 2)])
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(params=kernels.instruction_sets())
def cpu(request, launches, always_kernels):
    yield from on_kernels(request.param, launches)


def layer(*sizes, bias=False, **options):
    conv = nn.Conv2d(*sizes, **{"padding": sizes[2] // 2, **options}, bias=bias)
    return Call(randomise(conv), lambda conv, x: convolution(x, conv))


@every_kind
@both_dtypes
@pytest.mark.parametrize("seed", range(3))
def test_random_shapes_and_slices(cpu, size, stride, dtype, seed):
    rng, widths = random.Random(seed), [2, 3, 5, 8, 16, 17, 32, 48, 67]
    for _ in range(12):
        inputs, outputs = rng.choice(widths), rng.choice([1, *widths])
        module = layer(inputs, outputs, size, stride, bias=rng.random() < 0.4).to(dtype)
        if rng.random() < 0.5:
            module.to(memory_format=torch.channels_last)
        sides = [rng.choice([1, 2, 3, 4, 7, 12, 16, 37, 40]) for _ in range(2)]
        start = rng.choice([0, 0, 3, 16])
        assert_accurate(module, random_map((3, start + inputs, *sides), cpu, dtype)[:, start:])


@every_layout
def test_depthwise(cpu, launches, layout):
    rng = random.Random(0)
    for _ in range(30):
        channels, start = rng.choice([2, 3, 8, 17, 32, 40, 67]), rng.choice([0, 0, 3])
        module = layer(channels, channels, 5, groups=channels, bias=rng.random() < 0.5)
        module.to(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
        module.requires_grad_(rng.random() < 0.8)
        sides = [rng.choice([1, 2, 7, 19, 20, 21, 39, 40, 41, 42, 83]) for _ in range(2)]
        x = random_map((2, start + channels, *sides), cpu, layout=layout)[:, start:]
        launches.clear()
        assert_accurate(module, x)
        assert launches == ["convolution", "convolution_backward"]


@every_layout
@pytest.mark.parametrize("seed", range(3))
def test_planar(cpu, launches, monkeypatch, layout, seed):
    monkeypatch.setattr(choice, "worthwhile", lambda *_: ["planar"])
    rng = random.Random(seed)
    for _ in range(25):
        groups, dilation, start = (
            rng.choice([1, 1, 2, 3]),
            rng.choice([1, 1, 2]),
            rng.choice([0, 3]),
        )
        inputs, outputs = (groups * rng.choice([1, 2, 5, 6, 16, 19, 70]) for _ in range(2))
        size = rng.choice([(1, 1), (1, 1), (3, 3), (3, 3), (1, 5), (3, 1), (7, 7)])
        padding, bias = tuple(n // 2 * dilation for n in size), rng.random() < 0.5
        conv = nn.Conv2d(inputs, outputs, size, 1, padding, dilation, groups, bias)
        module = Call(randomise(conv), lambda conv, x: convolution(x, conv))
        module.to(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
        module.requires_grad_(rng.random() < 0.8)
        sides = [rng.choice([1, 2, 3, 5, 8, 17, 33]) for _ in range(2)]
        x = random_map((rng.choice([1, 3]), start + inputs, *sides), cpu, layout=layout)[:, start:]
        launches.clear()
        assert_accurate(module, x)
        assert launches == ["convolution", "convolution_backward"]


@every_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 2)])
def test_a_type_that_the_cpu_lacks_is_convolved_in_float32(
    monkeypatch, layout, dtype, size, stride
):
    monkeypatch.setattr(choice, "is_emulated", lambda _: True)
    module, x = (
        layer(9, 7, size, stride, bias=True),
        random_map((2, 9, 8, 11), "cpu", dtype, layout),
    )
    wide = results(module.to(dtype).float(), [x.float()], "fused")["output"]
    with torch.autocast("cpu", dtype):
        assert torch.equal(results(module, [x], "fused")["output"], wide.to(dtype))
    assert_accurate(module.to(dtype), x)


@every_layout
@pytest.mark.parametrize("shape", [(2, 32, 80, 80), (3, 128, 20, 20), (1, 24, 7, 301)], ids=str)
def test_winograd_is_nearly_as_accurate_as_the_direct_sum(cpu, layout, shape):
    found = errors(layer(shape[1], 48, 3), [random_map(shape, cpu, layout=layout)])
    assert max(error.fused for error in found) < 3e-6


@every_kind
@both_dtypes
@pytest.mark.parametrize("shape", [(2, 16, 90, 160), (2, 200, 20, 20), (1, 4, 3, 2001)], ids=str)
def test_many_bands_and_wide_layers(cpu, size, stride, dtype, shape):
    module = layer(shape[1], 2 * shape[1], size, stride, bias=True).to(dtype)
    assert_accurate(module, random_map(shape, cpu, dtype))


@both_dtypes
@pytest.mark.parametrize("bands", [1, 3, 4, 5, 6])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_stem_whose_images_need_no_gradient(cpu, dtype, bands, stride):
    images = torch.rand(2, 45, 62, bands).permute(0, 3, 1, 2).to(dtype)
    conv = layer(bands, 16, 3, stride, bias=True).inner.to(dtype)
    module = Call(conv, lambda conv, scale: convolution(images.to(scale.dtype), conv) + scale)
    assert_accurate(module, torch.zeros((), dtype=dtype))


@every_kind
def test_a_frozen_weight(cpu, size, stride):
    assert_accurate(layer(9, 7, size, stride).requires_grad_(False), random_map((2, 9, 8, 11), cpu))


@every_kind
def test_under_autocast_the_weight_and_its_gradient_stay_float32(cpu, size, stride):
    module, x = layer(24, 40, size, stride), random_map((2, 24, 9, 11), cpu, torch.bfloat16)
    module.inner.weight.data = module.inner.weight.bfloat16().float()
    exact = results(module, [x.float()], "reference")
    with torch.autocast("cpu", torch.bfloat16):
        found = results(module, [x], "fused")
    name = "gradient of inner.weight"
    assert found["output"].dtype is torch.bfloat16
    torch.testing.assert_close(found[name], exact[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {}),
        (1, {"stride": 2}),
        (3, {"stride": (1, 2)}),
        (3, {"padding": 0}),
        (3, {"padding": "same"}),
        (3, {"dilation": 2}),
        (3, {"groups": 2, "stride": 2}),
        (3, {"dilation": (1, 2), "padding": (1, 2)}),
        (3, {"padding_mode": "reflect"}),
    ],
    ids=str,
)
def test_other_convolutions_go_to_torch(launches, always_kernels, size, options):
    module, x = layer(4, 6, size, **options), random_map((2, 4, 9, 8), "cpu")
    assert_same_results(results(module, [x], "fused"), results(module, [x], "reference"))
    assert launches == []


@pytest.mark.skipif(kernels.instruction_set() == "baseline", reason="oneDNN always runs")
@pytest.mark.parametrize(
    ("size", "shape", "training", "expected"),
    [
        (3, (8, 32, 80, 80), False, True),
        (3, (1, 256, 7, 7), True, False),
        (1, (8, 32, 80, 80), True, True),
        (1, (8, 32, 80, 80), False, False),
    ],
)
def test_kernels_take_only_what_they_are_faster_at(launches, size, shape, training, expected):
    with torch.set_grad_enabled(training), rsfast.use_backend("fused"):
        layer(shape[1], shape[1], size)(random_map(shape, "cpu"))
    assert bool(launches) == expected
