import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import randomise
from rsfast.diagnostics.cases import ema_case
from rsfast.diagnostics.speed import Contender, Setting
from rsfast.nn import EMA
from tests.ops.helpers import assert_accurate, every_dtype, every_layout, random_map


def check(shape, factor, device, dtype=torch.float32, layout="channels-last"):
    module = randomise(EMA(shape[1], factor=factor)).to(device, dtype)
    if layout == "channels-last":
        module.to(memory_format=torch.channels_last)
    assert_accurate(module, random_map(shape, device, dtype, layout))


@every_dtype
@every_layout
def test_accuracy(device, dtype, layout):
    check((1, 16, 18, 21), 2, device, dtype, layout)


@pytest.mark.parametrize("k", [1, 3, 5, 6, 18])
def test_group_widths(device, k):
    check((1, 2 * k, 4, 9), 2, device)


@pytest.mark.parametrize("size", [(1, 9), (9, 1), (1, 1), (2, 2), (37, 41)], ids=str)
def test_map_sizes(device, size):
    check((2, 6, *size), 1, device)


@every_dtype
@every_layout
@pytest.mark.parametrize(
    ("shape", "factor"), [((4, 256, 20, 20), 32), ((2, 64, 80, 80), 8)], ids=str
)
def test_model_shapes(native_device, shape, factor, dtype, layout):
    check(shape, factor, native_device, dtype, layout)


@every_layout
@pytest.mark.parametrize("k", [2, 3, 4, 12, 32])
@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (6, 8), (35, 7)], ids=str)
def test_interleaved_groups(native_device, k, size, layout):
    """The CPU kernel takes small groups four at a time."""
    check((2, 8 * k, *size), 8, native_device, layout=layout)


@every_layout
@pytest.mark.parametrize("upstream", ["expanded", "NCHW", "channels-last", "transposed"])
def test_interleaved_groups_with_a_gradient_in_another_layout(native_device, layout, upstream):
    shape, module = (2, 32, 6, 6), randomise(EMA(32, factor=8)).to(native_device)
    x = random_map(shape, native_device, layout=layout).requires_grad_()
    dy = random_map(shape, native_device, layout="NCHW" if upstream == "NCHW" else "channels-last")
    dy = {"expanded": dy[0, 0, 0, 0].expand(shape), "transposed": dy.contiguous().mT}.get(
        upstream, dy
    )
    found = torch.autograd.grad(module(x), x, dy)
    with rsfast.use_backend("reference"):
        torch.testing.assert_close(
            found, torch.autograd.grad(module(x), x, dy), rtol=1e-4, atol=1e-4
        )


def test_more_than_65535_groups(native_device):
    check((2100, 64, 3, 4), 32, native_device)


def test_saves_nothing_large_but_its_input():
    module, x, saved = EMA(256), torch.randn(4, 256, 20, 20, requires_grad=True), []
    with (
        rsfast.use_backend("fused"),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x),
    ):
        module(x)
    assert [t.data_ptr() for t in saved if t.numel() > 1000] == [x.data_ptr()]


def test_keeps_at_most_a_third_of_eagers_memory():
    case, setting = ema_case((4, 256, 20, 20)), Setting(torch.device("cpu"))
    fused, eager = (
        Contender(case, setting, way, "NCHW").saved_bytes() for way in ("fused", "eager")
    )
    assert 0 < fused <= eager / 3


def test_has_the_authors_parameter_names_and_a_keyword_only_factor():
    layers = ("gn", "conv1x1", "conv3x3")
    assert set(EMA(64).state_dict()) == {f"{n}.{p}" for n in layers for p in ("weight", "bias")}
    with pytest.raises(TypeError):
        EMA(64, 8)
