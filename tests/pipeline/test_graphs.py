"""CUDA graphs, with a stand-in for the capture. tests/ops/test_gpu.py has the real one."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rsfast
from rsfast.ops.devices import DTYPES
from rsfast.training.gradients import Gradients, _library_parameters
from rsfast.training.graphs import FEWEST_ROWS, ReplayedGradients
from tests.models.helpers import random_targets

NO_SCALING = torch.GradScaler("cpu", enabled=False)


def batch(images, boxes):
    return torch.rand(images, 3, 64, 64), random_targets(boxes, images, 3, (64, 64), (4, 40))


def both_ways(capture):
    model = rsfast.create_model("rs-featfusenet", 3)
    eager, twin = (Gradients(m, torch.float32, NO_SCALING) for m in (model, copy.deepcopy(model)))
    return eager, ReplayedGradients(twin, capture)


def assert_same_steps(eager, replayed, batches):
    for images, targets in batches:
        torch.testing.assert_close(replayed(images, targets), eager(images, targets))
        torch.testing.assert_close(replayed.eager.gradients, eager.gradients)
        torch.testing.assert_close(replayed.eager.model.state_dict(), eager.model.state_dict())


def test_replays_drop_no_box_and_leave_the_statistics_as_eager_steps_do():
    captures = []

    def capture(function):
        captures.append(function())  # a run here must leave no trace
        return function

    sizes = [(2, 30), (2, 0), (3, 9), (2, FEWEST_ROWS), (2, FEWEST_ROWS + 1), (2, 5), (3, 1)]
    assert_same_steps(*both_ways(capture), [batch(*size) for size in sizes])
    assert len(captures) == 3


def freezes_its_result(function):
    result = function()
    return lambda: result


def cannot_capture(function):
    function()
    raise RuntimeError("operation not permitted when stream is capturing\nand more")


@pytest.mark.parametrize(
    ("capture", "cause"),
    [(freezes_its_result, "other losses than an eager step"), (cannot_capture, "not permitted")],
)
def test_a_bad_graph_is_never_used(capture, cause):
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{cause}") as warned:
        assert_same_steps(*both_ways(capture), [batch(2, 9), batch(2, 9)])
    assert len(warned) == 1


def test_weights_lowered_together_as_on_a_gpu_give_autocasts_gradients():
    model, inputs = rsfast.create_model("rs-featfusenet", 3).place(torch.device("cpu")), batch(2, 9)
    plain, lowered = (
        Gradients(m, torch.float16, NO_SCALING) for m in (model, copy.deepcopy(model))
    )
    for name, parameter in _library_parameters(lowered.model):
        lowered.lowered[name] = torch.empty_like(parameter, dtype=torch.float16, requires_grad=True)
    torch.testing.assert_close(lowered(*inputs), plain(*inputs))
    torch.testing.assert_close(lowered.gradients, plain.gradients)
    assert len(lowered.lowered) > 70


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        *(("rs-featfusenet", {}, dtype) for dtype in DTYPES.values()),
        ("yolov8n", {"box_loss": "wiou-v2"}, torch.bfloat16),
        *((name, {}, torch.float32) for name in ("fessd", "ssd", "ghostnet", "mobilenetv3")),
    ],
)
def test_the_captured_part_neither_reads_nor_uses_the_host(name, options, dtype):
    devices = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            leaves = torch.utils._pytree.tree_leaves(arguments)
            devices.update(t.device.type for t in leaves if isinstance(t, torch.Tensor))
            return op(*arguments, **options or {})

    with torch.device("meta"):
        model = rsfast.create_model(name, 3, **options).place(torch.device("meta"))
        images, targets = torch.empty(2, 3, 320, 320), torch.empty(9, 6)
    step = Gradients(model, dtype, NO_SCALING)
    with rsfast.use_backend("fused"), Watch():
        losses = step(images.to(dtype), targets)
    assert (len(losses), losses.dtype, devices) == (len(model.LOSS_NAMES), torch.float32, {"meta"})
