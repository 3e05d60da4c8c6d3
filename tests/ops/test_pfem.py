import copy

import pytest
import torch
from torch import nn

import rsfast
from rsfast.diagnostics.accuracy import randomise, results
from rsfast.diagnostics.cases import PfemGate
from rsfast.nn import PFEM
from tests.ops.helpers import (
    assert_accurate,
    assert_same_results,
    every_dtype,
    every_layout,
    random_map,
)


@every_dtype
@every_layout
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_accuracy(device, dtype, layout, training):
    module = randomise(PFEM(10)).to(device, dtype).train(training)
    assert_accurate(module, random_map((2, 10, 15, 19), device, dtype, layout))


@every_layout
@pytest.mark.parametrize(
    "shape", [(2, 3, 1, 9), (2, 5, 9, 1), (5, 6, 1, 1), (1, 1, 6, 5), (18, 2, 3, 3)], ids=str
)
def test_map_sizes(device, shape, layout):
    assert_accurate(randomise(PFEM(shape[1])).to(device), random_map(shape, device, layout=layout))


@every_layout
def test_gate_across_tiles(device, layout):
    """More channels than a tile or a step of the gate, and more chunks than a block of them."""
    for shape in [(1, 66, 2, 3), (1, 2, 130, 131)]:
        maps = [random_map(shape, device, layout=layout) for _ in range(3)]
        assert_accurate(randomise(PfemGate(shape[1])).to(device), *maps)


@every_dtype
@every_layout
@pytest.mark.parametrize("shape", [(2, 32, 80, 80), (2, 128, 20, 20), (1, 24, 7, 301)], ids=str)
def test_model_shapes(native_device, shape, dtype, layout):
    module = randomise(PFEM(shape[1])).to(native_device, dtype)
    if layout == "channels-last":
        module.to(memory_format=torch.channels_last)
    assert_accurate(module, random_map(shape, native_device, dtype, layout))


@every_layout
def test_maps_larger_than_the_cache(native_device, layout):
    maps = [random_map((11, 32, 79, 81), native_device, layout=layout) for _ in range(3)]
    assert_accurate(randomise(PfemGate(32)).to(native_device), *maps)


@every_layout
def test_ties_and_signs_of_the_pooled_norm(device, layout):
    module = randomise(PFEM(6)).to(device)
    module.bn_gate.weight.data = torch.tensor([1.0, -1.0, 0.0, 0.5, -2.0, 0.0], device=device)
    assert_accurate(module, random_map((2, 6, 23, 29), device, layout=layout).clamp(-1, 1))


@pytest.mark.parametrize("frozen", ["bn_gate", "bn1x1", "bn3x3"])
def test_one_norm_in_eval_mode_while_training(device, frozen):
    module = randomise(PFEM(4)).to(device)
    module.get_submodule(frozen).eval()
    assert_accurate(module, random_map((2, 4, 5, 7), device))


@pytest.mark.parametrize("momenta", [(None, None, None), (0.1, None, 0.5)], ids=str)
def test_running_statistics_over_several_steps(device, momenta):
    fused = randomise(PFEM(4)).to(device)
    fused.bn_gate.momentum, fused.bn1x1.momentum, fused.bn3x3.momentum = momenta
    eager = copy.deepcopy(fused).double()
    for step in range(3):
        fused(x := random_map((2, 4, 5, 7), device) + step)
        with rsfast.use_backend("reference"):
            eager(x.double())
    assert fused.bn1x1.num_batches_tracked == 3
    assert_same_results(fused.state_dict(), eager.float().state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_norms_without_running_statistics(device, training):
    module = PFEM(4)
    module.bn_gate, module.bn3x3 = (nn.BatchNorm2d(4, track_running_stats=False) for _ in range(2))
    assert_accurate(randomise(module).to(device).train(training), random_map((2, 4, 5, 7), device))


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "norm",
    [Doubled(4), nn.GroupNorm(2, 4), nn.SyncBatchNorm(4), nn.BatchNorm2d(4, affine=False)],
    ids=str,
)
def test_other_norms_are_called_as_modules(launches, norm):
    module, x = PFEM(4), torch.randn(2, 4, 5, 7)
    module.bn1x1 = norm
    assert_same_results(results(module, [x], "auto"), results(module, [x], "reference"))
    assert "pfem_gate" not in launches
    with pytest.raises(rsfast.ops.BackendError, match="replaced"):
        results(module, [x], "fused")


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_one_value_a_channel_is_an_error_only_in_training(backend):
    module, x = PFEM(4), torch.randn(1, 4, 1, 1)
    with rsfast.use_backend(backend):
        assert module.eval()(x).isfinite().all()
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            module.train()(x)
