import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rsfast
from rsfast.diagnostics.accuracy import randomise, results
from rsfast.nn import ConvBNAct
from rsfast.ops import norm_act
from tests.ops.helpers import (
    Call,
    assert_accurate,
    assert_same_results,
    every_dtype,
    every_layout,
    random_map,
)

ACTIVATIONS = {
    "silu": nn.SiLU(),
    "relu": nn.ReLU(),
    "relu6": nn.ReLU6(),
    "leaky_relu": nn.LeakyReLU(0.2),
    "hardswish": nn.Hardswish(),
    "identity": nn.Identity(),
}
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def fused(norm, **options):
    return Call(randomise(norm), lambda norm, x, *rest: norm_act(x, norm, *rest, **options))


def test_the_reference_is_torchs_own_layers():
    module, maps = fused(nn.BatchNorm2d(5)), [torch.randn(3, 5, 4, 6) for _ in range(2)]
    oracle = Call(module.inner, lambda norm, x, residual: F.silu(norm(x)) + residual)
    found, expected = (results(m, maps, "reference") for m in (module, oracle))
    assert_same_results(found, expected, rtol=0, atol=0)


@every_dtype
@every_layout
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("maps", [1, 2], ids=["plain", "residual"])
def test_accuracy(device, dtype, layout, training, maps):
    module = fused(nn.BatchNorm2d(19)).to(device, dtype).train(training)
    assert_accurate(
        module, *(random_map((3, 19, 11, 13), device, dtype, layout) for _ in range(maps))
    )


@every_activation
@every_layout
@pytest.mark.parametrize("place", ["none", "before", "after"])
def test_each_activation_against_torchs_layers(device, activation, layout, place):
    def layers(norm, x, residual=0):
        act = ACTIVATIONS[activation]
        return act(norm(x) + residual) if place == "before" else act(norm(x)) + residual

    options = {"activation": activation, "slope": 0.2, "residual_first": place == "before"}
    module = fused(nn.BatchNorm2d(19), **options).to(device)
    module.inner.weight.data *= 4  # past every bend
    maps = [random_map((2, 19, 5, 7), device, layout=layout) for _ in range(1 + (place != "none"))]
    expected = results(Call(module.inner, layers), maps, "reference")
    for backend in ("fused", "reference"):
        assert_same_results(results(module, maps, backend), expected)


@every_dtype
@pytest.mark.parametrize("activation", ["relu", "hardswish"])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_accuracy_with_the_residual_first(device, dtype, activation, training):
    module = fused(nn.BatchNorm2d(19), activation=activation, residual_first=True)
    maps = (random_map((3, 19, 11, 13), device, dtype) for _ in range(2))
    assert_accurate(module.to(device, dtype).train(training), *maps)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, inside the interpreter
@every_activation
def test_bends_and_values_that_are_not_finite(device, activation):
    norm = nn.BatchNorm2d(1, eps=0.25).to(device).eval()
    norm.running_var.fill_(0.75)
    x = torch.tensor([-3, 0, 3, 6, torch.inf, torch.nan], device=device).view(1, 1, 1, -1)
    x.requires_grad_()
    found, exact = norm_act(x, norm, activation=activation, slope=0.2), ACTIVATIONS[activation](x)
    torch.testing.assert_close(found, exact, equal_nan=True)
    slopes = (torch.autograd.grad(y.sum(), x)[0][..., :4] for y in (found, exact))
    torch.testing.assert_close(*slopes)


def test_an_unknown_activation_is_named():
    with pytest.raises(ValueError, match=r"one of silu, .* not 'gelu'"):
        norm_act(torch.randn(2, 4, 3, 3), nn.BatchNorm2d(4), activation="gelu")


@every_layout
@pytest.mark.parametrize(
    "shape",
    [(2, 3, 1, 9), (2, 5, 9, 1), (5, 6, 1, 1), (1, 1, 6, 5), (1, 66, 2, 3)],
    ids=str,
)
def test_map_sizes(device, shape, layout):
    maps = (random_map(shape, device, layout=layout) for _ in range(2))
    assert_accurate(fused(nn.BatchNorm2d(shape[1])).to(device), *maps)


@every_layout
def test_programs_that_take_several_tiles(device, layout, monkeypatch):
    """Their shares are uneven, and cross from one image into the next."""
    launcher = pytest.importorskip("rsfast.ops.norm_act.triton")
    monkeypatch.setattr(launcher, "PROGRAMS", 8)
    x = random_map((3, 40, 17, 18), device, layout=layout) + torch.arange(18, device=device)
    assert_accurate(fused(nn.BatchNorm2d(40)).to(device), x)


def test_more_partial_sums_than_one_step_adds(device):
    assert_accurate(fused(nn.BatchNorm2d(2)).to(device), random_map((66, 2, 3, 3), device))


@every_dtype
@every_layout
@pytest.mark.parametrize("first", [False, True], ids=["residual last", "residual first"])
def test_maps_larger_than_the_cache(native_device, dtype, layout, first):
    maps = [random_map((11, 32, 79, 81), native_device, dtype, layout) for _ in range(2)]
    module = fused(nn.BatchNorm2d(32), residual_first=first)
    assert_accurate(module.to(native_device, dtype), *maps)


@pytest.mark.parametrize("first", [False, True], ids=["residual last", "residual first"])
def test_a_residual_of_another_layout_or_dtype(device, first):
    module = fused(nn.BatchNorm2d(6), residual_first=first).to(device)
    x = random_map((2, 6, 5, 7), device)
    assert_accurate(module, x, random_map((2, 9, 5, 7), device, layout="NCHW")[:, 2:8])
    torch.testing.assert_close(module(x.bfloat16(), x), module(x, x), rtol=0.03, atol=0.03)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, inside the interpreter
def test_silu_over_the_whole_range(device):
    norm = nn.BatchNorm2d(1, eps=0.25).to(device).eval()
    norm.running_var.fill_(0.75)
    sizes = torch.cat([torch.logspace(-30, 37, 300), torch.linspace(0, 80, 999)])
    x = torch.cat([sizes, -sizes]).view(1, 1, 1, -1).to(device).requires_grad_()
    found, exact = norm_act(x, norm), F.silu(x.double())
    torch.testing.assert_close(found, exact.float(), rtol=2e-5, atol=1e-30)
    slopes = (torch.autograd.grad(y.sum(), x)[0] for y in (found, exact))
    torch.testing.assert_close(*slopes, rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("momentum", [0.03, 1.0, None])
def test_running_statistics_over_several_steps(device, momentum):
    norm = randomise(nn.BatchNorm2d(4, momentum=momentum)).to(device)
    eager = copy.deepcopy(norm).double()
    for step in range(3):
        norm_act(x := random_map((2, 4, 5, 7), device) + step, norm)
        eager(x.double())
    assert norm.num_batches_tracked == 3
    assert_same_results(norm.state_dict(), eager.float().state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_a_norm_without_running_statistics(device, training):
    module = fused(nn.BatchNorm2d(4, track_running_stats=False)).to(device).train(training)
    assert_accurate(module, random_map((2, 4, 5, 7), device))


def test_only_the_input_is_saved(any_device):
    x, residual = (random_map((2, 8, 9, 9), any_device).requires_grad_() for _ in range(2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        norm_act(x, nn.BatchNorm2d(8).to(any_device), residual)
    assert [t.data_ptr() for t in saved if t.dim() == 4] == [x.data_ptr()]


@pytest.mark.parametrize(
    "norm", [nn.GroupNorm(2, 4), nn.SyncBatchNorm(4), nn.BatchNorm2d(4, affine=False)], ids=str
)
def test_other_norms_are_called_as_modules(launches, norm):
    x = torch.randn(2, 4, 5, 7)
    assert torch.equal(norm_act(x, norm), F.silu(norm(x)))
    assert launches == []
    with rsfast.use_backend("fused"), pytest.raises(rsfast.ops.BackendError, match="replaced"):
        norm_act(x, norm)


@pytest.mark.usefixtures("always_kernels")
def test_one_value_a_channel_is_an_error_only_in_training():
    norm, x = nn.BatchNorm2d(4), torch.randn(1, 4, 1, 1)
    assert norm_act(x, norm.eval()).isfinite().all()
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        norm_act(x, norm.train())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("side", "is_fused"), [(6, False), (400, True)])
def test_by_default_only_large_maps_are_fused(launches, training, side, is_fused):
    block = randomise(ConvBNAct(4, 32, 3, 2)).train(training)
    x = random_map((2, 4, side, side), "cpu")
    with torch.set_grad_enabled(training):
        found, expected = (results(block, [x], backend) for backend in ("auto", "reference"))
    assert ("norm_act_into" in launches) == is_fused
    torch.testing.assert_close(found["output"], expected["output"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found["bn.running_var"], expected["bn.running_var"])


def test_inference_leaves_a_map_that_a_hook_has_seen(always_kernels):
    block, seen = randomise(ConvBNAct(4, 8)).eval(), []
    block.conv.register_forward_hook(lambda _, __, y: seen.extend([y, y.clone()]))
    with torch.no_grad():
        block(random_map((2, 4, 5, 5), "cpu"))
    assert torch.equal(*seen)
