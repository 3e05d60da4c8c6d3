"""The reference back end uses torch.cat and F.interpolate, which are the oracles."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rsfast
from rsfast.diagnostics.accuracy import randomise, relative_error, results
from rsfast.nn import C2f
from rsfast.ops.concatenation import upsample_onto
from tests.ops.helpers import (
    Call,
    assert_accurate,
    assert_same_results,
    every_dtype,
    every_layout,
    force_norm_kernels,
    random_map,
)


@every_layout
@pytest.mark.parametrize(
    ("depth", "shortcut", "pfem"), [(0, False, False), (1, False, True), (2, True, False)]
)
def test_c2f(device, layout, depth, shortcut, pfem):
    block = randomise(C2f(7, 10, depth, shortcut, pfem=pfem)).to(device)
    assert_accurate(block, random_map((2, 7, 6, 9), device, layout=layout))


def test_c2f_neither_concatenates_nor_copies_on_a_cpu(always_kernels):
    names = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            names.add(op.overloadpacket.__name__)
            return op(*arguments, **options or {})

    block, x = C2f(16, 32, 2, True), random_map((2, 16, 9, 9), "cpu").requires_grad_()
    dy = random_map((2, 32, 9, 9), "cpu")
    with Watch():
        torch.autograd.grad(block(x), x, dy)
    assert "norm_act_into" in names
    assert names & {"cat", "clone", "copy_", "add", "add_", "slice_backward"} == set()


@pytest.mark.parametrize("frozen", ["cv1", "m.0", "m", "cv2"])
def test_frozen_parts_of_c2f(any_device, frozen):
    block = randomise(C2f(8, 8, 2, True)).to(any_device)
    block.get_submodule(frozen).requires_grad_(False)
    x = random_map((2, 8, 5, 7), any_device)
    module = Call(block, lambda block, scale: block(x.to(scale.dtype)) * scale)
    assert_accurate(module, torch.ones((), device=any_device))


@pytest.mark.parametrize("layer", ["cv1", "m.0", "m.1.cv2", "cv2"])
def test_a_hook_that_changes_a_map_in_place(any_device, layer):
    block, x = randomise(C2f(8, 8, 2, True)).to(any_device), random_map((2, 8, 5, 7), any_device)
    block.get_submodule(layer).register_forward_hook(lambda _, inputs, y: y.mul_(3))
    assert_same_results(results(block, [x], "fused"), results(block, [x], "reference"))


def test_a_replaced_bottleneck(any_device):
    block = C2f(8, 8, 2, True)
    block.m[0], block.m[1].cv2 = nn.Conv2d(4, 4, 1), nn.Tanh()
    assert_accurate(randomise(block).to(any_device), random_map((2, 8, 5, 7), any_device))


def test_two_calls_before_one_backward_pass(any_device):
    block = randomise(C2f(8, 8, 2, True)).to(any_device)
    module = Call(block, lambda block, x: block(block(x)) + block(2 * x))
    assert_accurate(module, random_map((2, 8, 5, 7), any_device))


@every_dtype
@every_layout
@pytest.mark.parametrize("size", [(6, 10), (5, 9)], ids=str)
def test_upsampling_onto_a_map(any_device, dtype, layout, size):
    maps = (random_map(s, any_device, dtype, layout) for s in [(2, 19, 3, 5), (2, 7, *size)])
    assert_accurate(Call(None, lambda _, *maps: upsample_onto(*maps)), *maps)


def test_double_backward_through_a_detector(monkeypatch):
    force_norm_kernels(monkeypatch)
    model, images = rsfast.create_model("yolov8n", 2).eval(), torch.rand(1, 3, 64, 64)

    def penalty(model, images):
        scores = model(images)[:, 4:].log().sum()
        return torch.autograd.grad(scores, images, create_graph=True)[0].square().sum()

    found = []
    for backend in ("auto", "reference"):
        with rsfast.use_backend(backend):
            size = penalty(model, images.requires_grad_())
            found.append(torch.autograd.grad(size, model.backbone.stem[0].conv.weight)[0] / size)
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("side", [5, 24, 34, 48, 68])
def test_c2f_where_only_some_maps_are_large_enough_to_fuse(side):
    block, x = randomise(C2f(8, 32, 2, True)), random_map((2, 8, side, side), "cpu")
    found, expected = (results(block, [x], backend) for backend in ("auto", "reference"))
    assert max(relative_error(found[name], expected[name]) for name in expected) < 1e-4
