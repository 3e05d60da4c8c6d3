"""The kernel against the reference. tests/models holds both against Ultralytics."""

import subprocess
import sys

import pytest
import torch

import rsfast
from rsfast import ops
from rsfast.diagnostics.accuracy import results
from rsfast.diagnostics.cases import DetectionLoss
from rsfast.nn import BoxLoss
from rsfast.ops import kernels
from rsfast.ops.box_loss.options import BOX_LOSSES
from rsfast.ops.detection_loss import _backward, _forward
from rsfast.ops.detection_loss.assignment import _candidates, assign
from rsfast.ops.detection_loss.predictions import Level, Predictions, decode_boxes
from tests.models.helpers import random_targets
from tests.ops.helpers import Call, assert_accurate, assert_same_results, every_dtype

LEVELS, EXTENT = [Level(8, 12, 16), Level(16, 6, 8), Level(32, 3, 4)], (128, 96)


def random_logits(batch, classes, device="cpu", dtype=torch.float32, levels=LEVELS):
    cells = (batch, sum(level.height * level.width for level in levels))
    near = -0.6 * torch.arange(16).repeat(4)  # boxes that overlap small targets
    logits = torch.randn(*cells, 64) + near, 2 * torch.randn(*cells, classes) - 2
    return [t.to(device, dtype) for t in logits]


def flat_logits(device="cpu"):
    """Every metric is 0."""
    return torch.zeros(1, 252, 64, device=device), torch.full(
        (1, 252, 1), -torch.inf, device=device
    )


def owners(logits, targets, backend):
    """Each anchor's row of the targets, or -1."""
    if backend == "fused":
        sizes = [size for level in LEVELS for size in level]
        return (
            _forward(
                *logits, targets.to(logits[0].device), None, sizes, False, 0.0, "ciou", 0.0, True
            )[2]
            .flatten()
            .cpu()
        )
    predictions = Predictions(*(t.cpu() for t in logits), LEVELS)
    cell, box, _ = assign(predictions, *targets[:, :2].long().T, targets[:, 2:])
    return torch.full(logits[0].shape[:2], -1).flatten().index_put((cell,), box)


def test_candidates_are_the_anchors_strictly_inside_the_widened_box():
    # Some edges fall on anchors, and some outside the image.
    boxes = random_targets(300, 1, 1, (160, 130))[:, 2:].round() - 16
    centres = Predictions(*flat_logits(), LEVELS).anchors()[0]
    middle, half = (
        (boxes[:, :2] + boxes[:, 2:]) / 2,
        (boxes[:, 2:] - boxes[:, :2]).clamp(min=16) / 2,
    )
    inside = ((centres - middle[:, None]).abs() < half[:, None]).all(2)
    assert torch.equal(torch.stack(_candidates(boxes, LEVELS), dim=1), inside.nonzero())


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize(
    ("length", "thickness", "strides"),
    [
        (240, 6, {8, 16}),  # the finest level reaches its ends
        (241, 6, {16}),
        (241, 5, {8, 16}),  # under a third of a coarser cell
        (241, 17, {8, 16}),  # it holds centres of that level as it is
        (481, 10, {16}),
        (481, 11, {32}),
    ],
)
def test_the_levels_of_a_lifted_box(upright, length, thickness, strides):
    levels = [Level(stride, 512 // stride, 512 // stride) for stride in (8, 16, 32)]
    box = torch.tensor([[0, 61 - thickness / 2, length, 61 + thickness / 2]])
    anchors = _candidates(box[:, [1, 0, 3, 2]] if upright else box, levels, True)[1]
    table = Predictions(*random_logits(1, 1, levels=levels), levels).anchors()[1]
    assert set(table[anchors].flatten().tolist()) == strides


@pytest.mark.parametrize("strides", [(8, 16, 32), (2, 4, 8, 16)], ids=str)
def test_accuracy_with_lifted_boxes(native_device, strides):
    side = 18 * strides[-1]
    levels = [Level(stride, side // stride, side // stride) for stride in strides]
    targets = random_targets(80, 2, 3, (side, side), (side / 4, side))
    for rows, axis in ((targets[::2], 2), (targets[1::2], 3)):
        rows[:, axis + 2] = rows[:, axis] + 1.2 * strides[-1] * torch.rand(40)
    targets, logits = targets.to(native_device), random_logits(2, 3, native_device, levels=levels)
    lifted, usual = (
        Call(None, lambda _, *x, on=on: ops.detection_loss(*x, levels, targets, lift_thin_boxes=on))
        for on in (True, False)
    )
    assert_accurate(lifted, *logits)
    assert not torch.allclose(lifted(*logits), usual(*logits), rtol=1e-3)


def test_every_small_box_gets_an_anchor(native_device):
    targets = random_targets(300, 1, 1, EXTENT, sides=(2, 20))
    assert len(_candidates(targets[:, 2:], LEVELS)[0].unique()) == 300
    targets[:, 0] = torch.arange(300)  # an image each, so that none loses its anchors to another
    centres, strides = Predictions(*flat_logits(), LEVELS).anchors()
    sides = torch.cat([centres - targets[:, None, 2:4], targets[:, None, 4:] - centres], dim=2)
    near = 1 - (torch.arange(16) - (sides / strides).clamp(0, 15)[..., None]).abs()
    logits = [near.clamp(min=1e-9).log().flatten(2), torch.zeros(300, 252, 1)]  # they predict it
    found = owners([t.to(native_device) for t in logits], targets, "fused")
    assert len(found.unique()) == 1 + 300


@pytest.mark.parametrize(
    ("box", "expected"), [((0, 0, 128, 96), list(range(10))), ((40, 40, 70, 70), [])], ids=str
)
def test_ties_go_to_the_lowest_anchors_of_the_whole_image(native_device, box, expected):
    for backend in ("fused", "reference"):
        found = owners(flat_logits(native_device), torch.tensor([[0.0, 0, *box]]), backend)
        assert (found == 0).nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize("seed", range(6))
def test_the_assignment_is_the_references(native_device, seed):
    """Crowded, with repeated boxes, edges on anchors, and boxes that leave the image."""
    torch.manual_seed(seed)
    targets = random_targets(120, 3, 4, (160, 130)).round() - torch.tensor([0, 0, 16, 16, 16, 16])
    targets, logits = torch.cat([targets, targets[:20]]), random_logits(3, 4, native_device)
    found = owners(logits, targets, "fused")
    assert torch.equal(found, owners(logits, targets, "reference"))
    assert (found >= 0).sum() > 200


@every_dtype
@pytest.mark.parametrize("gamma", [0, 0.5])
@pytest.mark.parametrize(("boxes", "classes"), [(0, 3), (9, 1), (60, 21), (200, 80)])
def test_accuracy(native_device, dtype, gamma, boxes, classes):
    module = DetectionLoss(random_targets(boxes, 3, classes, EXTENT), LEVELS, gamma)
    assert_accurate(module.to(native_device), *random_logits(3, classes, native_device, dtype))


@pytest.mark.parametrize("strides", [(8, 16), (4, 8, 16, 32), (3, 7, 12, 20, 40, 96)], ids=str)
def test_other_levels_and_the_other_focus(native_device, strides):
    levels = [Level(stride, -(-96 // stride), -(-128 // stride)) for stride in strides]
    targets = random_targets(30, 2, 5, EXTENT).to(native_device)
    module = Call(
        None, lambda _, *logits: ops.detection_loss(*logits, levels, targets, 0.7, "easy")
    )
    assert_accurate(module, *random_logits(2, 5, native_device, levels=levels))


@every_dtype
@pytest.mark.parametrize("kind", BOX_LOSSES)
@pytest.mark.parametrize("boxes", [0, 60])
def test_every_box_loss(native_device, dtype, kind, boxes):
    """WIoU's running mean is among the results."""
    targets = random_targets(boxes, 3, 4, EXTENT).to(native_device)

    def loss(box, *logits):
        options = {"box_loss": kind, "running_mean": box.running_mean, "momentum": 0.3}
        return ops.detection_loss(*logits, LEVELS, targets, **options)

    assert_accurate(
        Call(BoxLoss(kind), loss).to(native_device), *random_logits(3, 4, native_device, dtype)
    )


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_the_box_term_is_the_box_loss_of_the_assigned_pairs(any_device, backend):
    logits, targets = (
        random_logits(2, 3, any_device),
        random_targets(30, 2, 3, EXTENT).to(any_device),
    )
    predictions = Predictions(*logits, LEVELS)
    cell, box, score = assign(predictions, *targets[:, :2].long().T, targets[:, 2:])
    predicted = decode_boxes(logits[0], *predictions.anchors()).flatten(0, 1)[cell]
    for kind in BOX_LOSSES:
        with rsfast.use_backend(backend):
            found = ops.detection_loss(*logits, LEVELS, targets, box_loss=kind)[0]
        pairs = ops.box_loss(predicted, targets[box, 2:], kind)
        torch.testing.assert_close(
            found, 7.5 * (score * pairs).sum() / score.sum(), rtol=1e-4, atol=0
        )


def test_strided_logits_and_boxes_without_area(native_device):
    targets = random_targets(20, 2, 5, EXTENT)
    targets[:5, 4:] = targets[:5, 2:4]
    logits = [t.mT.contiguous().mT for t in random_logits(2, 5, native_device)]
    assert_accurate(DetectionLoss(targets, LEVELS).to(native_device), *logits)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("step", [7919, 1_000_003])
def test_tasks_in_any_order_give_the_same_bits(native_device, monkeypatch, threads, step):
    module = DetectionLoss(random_targets(2000, 8, 7, EXTENT), LEVELS, 0.5).to(native_device)
    logits, before = random_logits(8, 7, native_device), torch.get_num_threads()
    expected = results(module, logits, "fused")
    monkeypatch.setattr(kernels, "TASK_STEP", step)
    torch.set_num_threads(threads)
    try:
        assert_same_results(results(module, logits, "fused"), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("which", [0, 1], ids=["boxes", "classes"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_the_loss(native_device, which, bad):
    module = DetectionLoss(torch.tensor([[0.0, 0, 10, 10, 60, 70]]), LEVELS).to(native_device)
    logits = random_logits(1, 2, native_device)
    logits[which][0, :, 0] = bad
    assert not module(*logits).sum().isfinite()


def test_5000_boxes_in_one_image_of_a_sparse_batch(any_device):
    levels = [Level(stride, 640 // stride, 640 // stride) for stride in (8, 16, 32)]
    dense, sparse = (
        random_targets(5000, 1, 3, (640, 640), (2, 40)),
        random_targets(6, 4, 3, (640, 640)),
    )
    module = DetectionLoss(torch.cat([dense, sparse]), levels).to(any_device)
    logits = random_logits(4, 3, any_device, levels=levels)
    found, expected = (results(module, logits, b)["output"] for b in ("fused", "reference"))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def test_memory_does_not_follow_batch_x_boxes_x_anchors():
    """At 16 x 5,000 x 8,400, a tensor of bytes would take 672 MB."""
    code = (
        "import resource, torch; from rsfast.diagnostics.cases import detection_loss_case as case\n"
        "module, logits = case(1, 5000, 640).module(), case(16, 0, 640).inputs()\n"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10\n"
        "before = peak(); module(*logits).sum().backward(); print(peak() - before)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 150


def test_opcheck(any_device):
    logits = [t.requires_grad_() for t in random_logits(2, 3, any_device)]
    targets, sizes = random_targets(9, 2, 3, EXTENT).to(any_device), [n for x in LEVELS for n in x]
    inputs, options = (
        (*logits, targets, targets.new_ones(())),
        (sizes, True, 0.1, "wiou-v2", 0.5, True),
    )
    losses, *saved = _forward(*inputs, *options)
    detached = (t.detach() for t in inputs)
    calls = {_forward: (*inputs, *options), _backward: (losses, *detached, *saved, *options)}
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op.overload, arguments).values()) == {"SUCCESS"}


def test_compile_and_double_backward(any_device):
    def gradient(loss, *logits):
        return torch.autograd.grad(loss(*logits).sum(), logits[1], create_graph=True)[0]

    loss = DetectionLoss(random_targets(9, 2, 3, EXTENT), LEVELS).to(any_device)
    logits = random_logits(2, 3, any_device)
    compiled = Call(loss, torch.compile(lambda m, *xs: m(*xs), backend="aot_eager", fullgraph=True))
    eager = Call(loss, lambda m, *xs: m(*xs))
    assert_same_results(results(compiled, logits, "fused"), results(eager, logits, "fused"))
    twice = Call(loss, lambda m, scores: gradient(m, logits[0].to(scores.dtype), scores))
    assert_same_results(*(results(twice, logits[1:], b) for b in ("auto", "reference")))


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"levels": LEVELS[:1]}, "2 to 6 levels"),
        ({"levels": LEVELS[:2]}, r"\(B, 240, classes\)"),
        ({"box_logits": torch.zeros(1, 252, 60)}, r"\(1, 252, 64\)"),
        ({"targets": torch.zeros(3, 5)}, r"\(T, 6\)"),
        ({"gamma": -1}, "gamma"),
    ],
)
def test_bad_arguments(launches, backend, change, message):
    arguments = dict(zip(("box_logits", "class_logits"), flat_logits(), strict=True))
    arguments |= {"levels": LEVELS, "targets": torch.zeros(0, 6)}
    with rsfast.use_backend(backend), pytest.raises(ValueError, match=message):
        ops.detection_loss(**arguments | change)
    assert launches == []
