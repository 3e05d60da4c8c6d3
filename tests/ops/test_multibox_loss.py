"""The kernel against the reference, and both against torchvision's SSD."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import rsfast
from benchmarks.ssd_peer import TorchvisionLoss
from rsfast import ops
from rsfast.diagnostics.accuracy import results
from rsfast.diagnostics.cases import MultiboxLoss
from rsfast.models.ssd.head import Head
from rsfast.ops import kernels
from rsfast.ops.multibox_loss import _backward, _forward
from rsfast.ops.multibox_loss.predictions import PriorPredictions, encode
from rsfast.ops.multibox_loss.reference import match
from tests.models.helpers import random_targets
from tests.ops.helpers import Call, assert_accurate, assert_same_results, every_dtype

EXTENT, SIZES = (104, 88), [(11, 13), (6, 7), (3, 4), (2, 2), (1, 1), (1, 1)]
PRIORS = Head([1] * 6, 1).priors(SIZES, torch.float32)
FOCAL, MINED = (2.0, None), (0.0, 3)
both_forms = pytest.mark.parametrize("form", [FOCAL, MINED], ids=["focal", "mined"])
both_backends = pytest.mark.parametrize("backend", ["fused", "reference"])


def random_outputs(batch, classes, device="cpu", dtype=torch.float32, count=None):
    cells = (batch, len(PRIORS) if count is None else count)
    return [(2 * torch.randn(*cells, width)).to(device, dtype) for width in (4, 1 + classes)]


def owners(targets, batch, backend, device="cpu"):
    if backend == "reference":
        return match(PRIORS, targets[:, 0].long(), targets[:, 2:], batch)
    inputs = *random_outputs(batch, 4, device), PRIORS.to(device), targets.to(device)
    return _forward(*inputs, 2.0, 0)[2].cpu()


@every_dtype
@pytest.mark.parametrize("form", [FOCAL, MINED, (0.5, 2), (0.0, None)], ids=str)
@pytest.mark.parametrize(("boxes", "classes"), [(0, 3), (9, 1), (40, 7), (300, 40)])
def test_accuracy(native_device, dtype, form, boxes, classes):
    module = MultiboxLoss(random_targets(boxes, 3, classes, EXTENT), PRIORS, *form)
    assert_accurate(module.to(native_device), *random_outputs(3, classes, native_device, dtype))


@both_forms
@pytest.mark.parametrize("count", [1, 15, 64, 129])
def test_any_number_of_priors_in_any_order(native_device, form, count):
    priors = PRIORS[torch.randperm(len(PRIORS))[:count]]
    module = MultiboxLoss(random_targets(20, 2, 3, EXTENT), priors, *form).to(native_device)
    outputs = [t.mT.contiguous().mT for t in random_outputs(2, 3, native_device, count=count)]
    assert_accurate(module, *outputs)


def test_a_trained_models_tiny_focal_losses(native_device):
    offsets, logits = random_outputs(2, 5, native_device)
    logits[..., 0] += 9
    assert_accurate(
        MultiboxLoss(torch.zeros(0, 6), PRIORS, *FOCAL).to(native_device), offsets, logits
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_matching_is_torchvisions(native_device, seed):
    """Crowded, with repeated boxes, and small ones for which priors of one area tie."""
    pytest.importorskip("torchvision")
    torch.manual_seed(seed)
    targets = random_targets(100, 1, 4, EXTENT)
    targets = torch.cat([targets, targets[:10], targets[:40].round()])
    peer = TorchvisionLoss(targets, PRIORS, 1)
    expected = peer.matches()[0].clamp(min=-1)[None]
    assert torch.equal(owners(targets, 1, "fused", native_device), expected)
    assert torch.equal(owners(targets, 1, "reference"), expected)


@both_backends
def test_the_mined_loss_and_its_gradients_are_torchvisions(any_device, backend):
    pytest.importorskip("torchvision")
    targets, outputs = random_targets(25, 3, 6, EXTENT), random_outputs(3, 6, any_device)
    ours, theirs = MultiboxLoss(targets, PRIORS, *MINED), TorchvisionLoss(targets, PRIORS, 3)
    found, expected = (results(m.to(any_device), outputs, backend) for m in (ours, theirs))
    assert_same_results(found, expected, rtol=1e-4, atol=1e-6)


def test_the_focal_loss_by_its_definition(native_device):
    targets, (offsets, logits) = random_targets(12, 2, 4, EXTENT), random_outputs(2, 4)
    rows = owners(targets, 2, "reference")
    truths = (targets[rows, 1].long() + 1).where(rows >= 0, 0)
    chances = (logits.softmax(2) * F.one_hot(truths, 5)).sum(2)
    expected = -((1 - chances) ** 2 * chances.log()).sum() / (rows >= 0).sum()
    found = ops.multibox_loss(*(t.to(native_device) for t in (offsets, logits, PRIORS, targets)))
    torch.testing.assert_close(found[1].cpu(), expected)


def test_offsets_that_cost_nothing_decode_to_the_targets(native_device):
    targets, (offsets, logits) = random_targets(12, 1, 4, EXTENT), random_outputs(1, 4)
    rows = owners(targets, 1, "reference")[0]
    offsets[0] = encode(targets[rows, 2:], PRIORS)
    found = ops.multibox_loss(*(t.to(native_device) for t in (offsets, logits, PRIORS, targets)))
    assert found[0] < 1e-9
    centres, sizes = PriorPredictions(offsets, logits, PRIORS).decode()[0, :4].T.chunk(2, dim=1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
    torch.testing.assert_close(corners[rows >= 0], targets[rows[rows >= 0], 2:], rtol=0, atol=1e-3)


def test_every_small_box_gets_a_prior(native_device):
    targets = random_targets(300, 1, 1, EXTENT, sides=(2, 20))
    targets[:, 0] = torch.arange(300)
    assert (owners(targets, 300, "fused", native_device) >= 0).any(1).all()


@both_forms
def test_padding_and_boxes_that_meet_no_prior_change_nothing(native_device, form):
    targets, outputs = random_targets(9, 2, 3, EXTENT), random_outputs(2, 3, native_device)
    idle = torch.tensor(
        [[7.0, -1, 0, 0, 50, 50], [0, 1, 30, 30, 30, 60], [1, 2, 900, 900, 950, 950]]
    )
    expected = results(MultiboxLoss(targets, PRIORS, *form).to(native_device), outputs, "fused")
    padded = MultiboxLoss(torch.cat([idle, targets]), PRIORS, *form).to(native_device)
    for backend in ("fused", "reference"):
        found = results(padded, outputs, backend)
        assert_same_results(found, expected | {"targets": padded.targets})


@both_backends
def test_an_empty_image_trains_the_background_and_ties_share_the_places(any_device, backend):
    offsets, logits = (
        torch.zeros_like(t).requires_grad_() for t in random_outputs(1, 1, any_device)
    )
    with rsfast.use_backend(backend):
        losses = ops.multibox_loss(
            offsets, logits, PRIORS.to(any_device), torch.zeros(0, 6), *MINED
        )
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([0, 3 * 0.693147])
    torch.testing.assert_close(
        logits.grad[..., 1], torch.full_like(offsets[..., 0], 1.5 / len(PRIORS))
    )
    assert not offsets.grad.any()


@both_forms
def test_an_empty_batch(form):
    outputs = [t.requires_grad_() for t in random_outputs(0, 3)]
    losses = ops.multibox_loss(*outputs, PRIORS, torch.zeros(0, 6), *form)
    losses.sum().backward()
    assert losses.tolist() == [0, 0]


@both_forms
@pytest.mark.parametrize(("threads", "step"), [(1, 7919), (3, 1_000_003)])
def test_tasks_in_any_order_give_the_same_bits(native_device, monkeypatch, form, threads, step):
    priors = torch.cat([PRIORS, PRIORS + 2, PRIORS - 3])
    module = MultiboxLoss(random_targets(200, 16, 7, EXTENT), priors, *form).to(native_device)
    outputs = random_outputs(16, 7, native_device, count=len(priors))
    expected, before = results(module, outputs, "fused"), torch.get_num_threads()
    monkeypatch.setattr(kernels, "TASK_STEP", step)
    torch.set_num_threads(threads)
    try:
        assert_same_results(results(module, outputs, "fused"), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)
    assert_same_results(expected, results(module, outputs, "reference"))


@both_forms
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_the_loss(native_device, form, bad):
    module = MultiboxLoss(torch.tensor([[0.0, 0, 10, 10, 60, 70]]), PRIORS, *form).to(native_device)
    for which, place in ((0, (0, ..., 2)), (1, (0, -1, 0)), (1, (0, 3, 2))):
        outputs = random_outputs(1, 2, native_device)
        outputs[which][place] = bad
        assert not module(*outputs).sum().isfinite()


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_memory_does_not_follow_boxes_x_priors(backend):
    """5,000 boxes in one image of a sparse batch: their IoUs alone would take 175 MB."""
    code = (
        "import resource, rsfast; from rsfast.diagnostics.cases import multibox_loss_case as case\n"
        "module, outputs = case(1, 5000, focal=True).module(), case(4, 0, focal=True).inputs()\n"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10\n"
        "before = peak()\n"
        f"with rsfast.use_backend({backend!r}): module(*outputs).sum().backward()\n"
        "print(peak() - before)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 150


def test_opcheck_compile_and_double_backward(any_device):
    outputs = [t.requires_grad_() for t in random_outputs(2, 3, any_device)]
    loss = MultiboxLoss(random_targets(9, 2, 3, EXTENT), PRIORS, 2.0, 3).to(any_device)
    inputs = (*outputs, loss.priors, loss.targets)
    losses, *saved = _forward(*inputs, 2.0, 3)
    calls = {
        _forward: (*inputs, 2.0, 3),
        _backward: (losses, *(t.detach() for t in inputs), *saved),
    }
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op.overload, arguments).values()) == {"SUCCESS"}

    compiled = Call(loss, torch.compile(lambda m, *xs: m(*xs), backend="aot_eager", fullgraph=True))
    eager = Call(loss, lambda m, *xs: m(*xs))
    assert_same_results(results(compiled, outputs, "fused"), results(eager, outputs, "fused"))
    twice = Call(
        loss, lambda m, x: torch.autograd.grad(m(outputs[0], x).sum(), x, create_graph=True)[0]
    )
    assert_same_results(*(results(twice, outputs[1:], b) for b in ("auto", "reference")))


@both_backends
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"priors": PRIORS[1:]}, r"\(928, 4\)"),
        ({"offsets": torch.zeros(1, 928, 5)}, r"\(1, 928, 4\)"),
        ({"class_logits": torch.zeros(1, 928, 1)}, r"1 \+ classes"),
        ({"targets": torch.zeros(3, 5)}, r"\(T, 6\)"),
        ({"targets": torch.tensor([[0.0, 3, 1, 1, 9, 9]])}, "class below 3"),
        ({"targets": torch.tensor([[1.0, 0, 1, 1, 9, 9]])}, "index below 1"),
        ({"targets": torch.tensor([[0.0, 0, 9, 1, 1, 9]])}, "x1 <= x2"),
        ({"gamma": -1}, "gamma"),
        ({"negatives": 0}, "negatives"),
        ({"negatives": 2.5}, "negatives"),
    ],
)
def test_bad_arguments(backend, change, message):
    arguments = dict(zip(("offsets", "class_logits"), random_outputs(1, 3), strict=True))
    arguments |= {"priors": PRIORS, "targets": torch.zeros(0, 6)}
    with rsfast.use_backend(backend), pytest.raises(ValueError, match=message):
        ops.multibox_loss(**arguments | change)
