import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import results
from rsfast.nn import FocalCIoULoss
from rsfast.ops import focal_ciou_loss
from tests.ops.helpers import assert_accurate, assert_same_results, every_dtype, random_boxes


@every_dtype
@pytest.mark.parametrize(
    ("gamma", "focus"), [(0.5, "hard"), (0, "hard"), (2.5, "hard"), (0.5, "easy")]
)
def test_accuracy(native_device, dtype, gamma, focus):
    boxes = [random_boxes(5003, native_device, dtype) for _ in range(2)]
    assert_accurate(FocalCIoULoss(gamma, focus, "none"), *boxes)


@pytest.mark.parametrize("count", [1, 3, 16, 17])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_counts_and_reductions(native_device, count, reduction):
    boxes = [random_boxes(count, native_device) for _ in range(2)]
    assert_accurate(FocalCIoULoss(reduction=reduction), *boxes)


def test_every_pair_on_a_small_grid(native_device):
    """All ties, touching edges, points, lines and swapped corners, each compared by itself."""
    boxes = torch.cartesian_prod(*[torch.arange(3.0)] * 4).to(native_device)
    pairs = [boxes.repeat_interleave(len(boxes), 0), boxes.repeat(len(boxes), 1)]
    module = FocalCIoULoss(0, reduction="none")
    found = results(module, pairs, "fused")
    assert all(t.isfinite().all() for t in found.values())
    assert_same_results(found, results(module, pairs, "reference"))


@every_dtype
def test_degenerate_boxes_are_finite(native_device, dtype):
    box, far, point, line = [10, 10, 50, 30], [3400, 3450, 3500, 3520], [8, 8, 8, 8], [8, 8, 8, 20]
    pairs = [
        (box, box),
        (far, far),
        (box, far),
        (point, point),
        (point, box),
        (box, line),
        (line, line),
    ]
    inputs = list(torch.tensor(pairs, dtype=dtype, device=native_device).unbind(1))
    for backend in ("fused", "reference"):
        found = results(FocalCIoULoss(reduction="none"), inputs, backend)
        assert all(t.isfinite().all() for t in found.values())
        assert found["output"][:2].abs().max() < 1e-6
        assert found["output"][2] > 1


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("gamma", [0, 0.5])
def test_a_bad_coordinate_spoils_its_own_pair_only(native_device, bad, gamma):
    boxes = torch.stack([random_boxes(20, native_device) for _ in range(2)])
    for i in range(8):
        boxes[i // 4, i, i % 4] = bad
    assert focal_ciou_loss(*boxes, gamma).isfinite().tolist() == [False] * 8 + [True] * 12


def test_mixed_dtypes_strides_and_batch_dimensions(native_device):
    pred = random_boxes(30, native_device, torch.float16).view(5, 6, 4)
    rows = torch.cat([torch.ones(30, 2), random_boxes(30)], dim=1).to(native_device)
    assert_accurate(FocalCIoULoss(reduction="none"), pred, rows[:, 2:].view(5, 6, 4))


def test_integer_targets(native_device):
    pred, target = (
        random_boxes(9, native_device).requires_grad_(),
        random_boxes(9, native_device).long(),
    )
    focal_ciou_loss(pred, target).sum().backward()
    expected = results(FocalCIoULoss(reduction="none"), [pred, target.float()], "reference")
    torch.testing.assert_close(focal_ciou_loss(pred, target), expected["output"])
    assert pred.grad.abs().sum() > 0


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_no_boxes_cost_nothing(reduction):
    pred = torch.zeros(0, 4, requires_grad=True)
    with rsfast.use_backend("fused"):
        loss = focal_ciou_loss(pred, torch.zeros(0, 4), reduction=reduction)
    loss.backward()
    assert loss == 0
    assert pred.grad.shape == (0, 4)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(3, 5), (3, 5)], {}, r"\(3, 5\)"),
        ([(3, 4), (2, 4)], {}, r"\(3, 4\).*\(2, 4\)"),
        ([(3, 4), (3, 4)], {"gamma": -1}, "gamma"),
        ([(3, 4), (3, 4)], {"focus": "soft"}, "soft"),
        ([(3, 4), (3, 4)], {"reduction": "max"}, "max"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        focal_ciou_loss(*map(torch.ones, shapes), **options)
