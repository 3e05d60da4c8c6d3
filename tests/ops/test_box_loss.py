import math

import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import results
from rsfast.nn import BoxLoss, FocalCIoULoss
from rsfast.ops import box_loss, focal_ciou_loss
from rsfast.ops.box_loss.options import BOX_LOSSES, WISE
from tests.ops.helpers import Call, assert_accurate, assert_same_results, every_dtype, random_boxes

every_kind = pytest.mark.parametrize("kind", BOX_LOSSES)


@every_dtype
@every_kind
def test_every_kind(native_device, dtype, kind):
    boxes = [random_boxes(2003, native_device, dtype) for _ in range(2)]
    assert_accurate(BoxLoss(kind, reduction="none").to(native_device), *boxes)


@pytest.mark.parametrize(
    ("kind", "name"), [("giou", "generalized"), ("diou", "distance"), ("ciou", "complete")]
)
def test_against_torchvision(native_device, kind, name):
    theirs = getattr(pytest.importorskip("torchvision.ops"), f"{name}_box_iou_loss")
    boxes = [random_boxes(500, native_device) for _ in range(2)]
    expected = results(Call(None, lambda _, *pair: theirs(*pair)), boxes, "reference")
    assert_same_results(
        results(BoxLoss(kind, reduction="none"), boxes, "fused"), expected, rtol=1e-4, atol=1e-6
    )


def as_published(kind, a, b, mean):
    """One pair, in the papers' own terms."""
    (w, h), (w2, h2) = ((x2 - x1, y2 - y1) for x1, y1, x2, y2 in (a, b))
    shared = math.prod(max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    misfit = 1 - shared / (w * h + w2 * h2 - shared)
    hull = [max(a[i + 2], b[i + 2]) - min(a[i], b[i]) for i in (0, 1)]
    gap = [(a[i] + a[i + 2] - b[i] - b[i + 2]) / 2 for i in (0, 1)]
    if kind == "siou":
        angle = 1 - 2 * math.sin(math.asin(abs(gap[1]) / math.hypot(*gap)) - math.pi / 4) ** 2
        distance = sum(1 - math.exp(-(2 - angle) * (gap[i] / hull[i]) ** 2) for i in (0, 1))
        shape = sum((1 - math.exp(-abs(p - q) / max(p, q))) ** 4 for p, q in ((w, w2), (h, h2)))
        return misfit + (distance + shape) / 2
    v1, beta = math.exp((math.hypot(*gap) / math.hypot(*hull)) ** 2) * misfit, misfit / mean
    return {
        "iou": misfit,
        "wiou-v2": beta**0.5 * v1,
        "wiou-v3": beta / (3 * 1.9 ** (beta - 3)) * v1,
    }[kind]


@pytest.mark.parametrize("kind", ["iou", "siou", *WISE])
def test_against_the_papers_formulas(native_device, kind):
    boxes = [random_boxes(200, native_device) for _ in range(2)]
    pairs = list(zip(*(t.tolist() for t in boxes), strict=True))
    mean = sum(as_published("iou", *pair, 1) for pair in pairs) / len(pairs)
    expected = [as_published(kind, *pair, mean) for pair in pairs]
    assert box_loss(*boxes, kind).tolist() == pytest.approx(expected, rel=1e-5)


def test_wious_mean_moves_only_on_finite_batches_in_training(any_device):
    module, boxes = (
        BoxLoss("wiou-v3").to(any_device),
        [random_boxes(50, any_device) for _ in range(2)],
    )
    first = module(*boxes)
    expected = 0.99 + 0.01 * box_loss(*boxes, "iou").mean()
    module(boxes[0] * torch.nan, boxes[1]), module(boxes[0][:0], boxes[1][:0])
    torch.testing.assert_close(module.eval()(*boxes), first)
    torch.testing.assert_close(module.running_mean, expected)
    assert list(module.state_dict()) == ["running_mean"]
    assert not BoxLoss("siou").state_dict()


def test_two_wiou_calls_before_one_backward_pass(any_device):
    module, target = BoxLoss("wiou-v2").to(any_device), random_boxes(50, any_device)
    twice = Call(
        module, lambda m, pred: m(pred, target.to(pred.dtype)) + m(pred + 3, target.to(pred.dtype))
    )
    assert_accurate(twice, random_boxes(50, any_device))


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


@every_kind
def test_every_pair_on_a_small_grid(native_device, kind):
    """All ties, touching edges, points, lines and swapped corners, each compared by itself."""
    boxes = torch.cartesian_prod(*[torch.arange(3.0)] * 4).to(native_device)
    pairs = [boxes.repeat_interleave(len(boxes), 0), boxes.repeat(len(boxes), 1)]
    module = BoxLoss(kind, 0, reduction="none").to(native_device).eval()
    found = results(module, pairs, "fused")
    assert all(t.isfinite().all() for t in found.values())
    assert_same_results(found, results(module, pairs, "reference"))


@every_dtype
@every_kind
def test_degenerate_boxes_are_finite(native_device, dtype, kind):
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
        found = results(BoxLoss(kind, reduction="none").to(native_device), inputs, backend)
        assert all(t.isfinite().all() for t in found.values())
        assert found["output"][:2].abs().max() < 1e-6
        assert found["output"][2] >= 1


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("kind", [kind for kind in BOX_LOSSES if kind not in WISE])
def test_a_bad_coordinate_spoils_its_own_pair_only(native_device, bad, kind):
    boxes = torch.stack([random_boxes(20, native_device) for _ in range(2)])
    for i in range(8):
        boxes[i // 4, i, i % 4] = bad
    assert box_loss(*boxes, kind).isfinite().tolist() == [False] * 8 + [True] * 12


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
        ([(3, 4), (3, 4)], {"kind": "eiou"}, "giou.*eiou"),
        ([(3, 4), (3, 4)], {"kind": "wiou-v3", "gamma": 0.5}, "no gamma"),
        ([(3, 4), (3, 4)], {"kind": "wiou-v2", "focus": "easy"}, "no focus"),
        ([(3, 4), (3, 4)], {"kind": "wiou-v2", "running_mean": torch.ones(3)}, r"\(3,\)"),
        ([(3, 4), (3, 4)], {"kind": "wiou-v2", "momentum": 2}, "momentum"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        box_loss(*map(torch.ones, shapes), **options)
