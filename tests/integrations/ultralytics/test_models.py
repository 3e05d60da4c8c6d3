"""Ultralytics' models and losses give the same numbers when they are accelerated."""

import copy
from types import SimpleNamespace

import pytest
import torch

import rsfast
from benchmarks.peer import their_labels
from rsfast.diagnostics.accuracy import relative_error
from tests.integrations.helpers import (
    accelerated_copy,
    assert_agree,
    assert_as_accurate_as_before,
    with_random_norms,
)
from tests.models.helpers import random_targets

CLASSES, SIDE = 5, 128


@pytest.fixture
def build(ultralytics):
    def detector(name="yolov8n", classes=CLASSES):
        model = ultralytics.nn.tasks.DetectionModel(f"{name}.yaml", nc=classes, verbose=False)
        model.args = SimpleNamespace(box=6.0, cls=0.8, dfl=1.1)
        for branch in model.model[-1].cv2:  # boxes of a trained model's sizes, so that many match
            if branch[-1].out_channels == 64:
                branch[-1].bias.data.copy_(-0.7 * torch.arange(16.0).repeat(4))
        return with_random_norms(model)

    return detector


def random_batch(boxes=30, device="cpu"):
    targets = random_targets(boxes, 2, CLASSES, (SIDE, SIDE), (3, 90))
    labels = their_labels(targets[targets[:, 0].argsort(stable=True)], SIDE)
    return {k: t.to(device) for k, t in {"img": torch.rand(2, 3, SIDE, SIDE), **labels}.items()}


def loss_step(model, batch):
    terms, logged = model(batch)
    parameters = [p for p in model.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(terms.sum(), parameters, materialize_grads=True)
    found = {f"term {i}": term for i, term in enumerate(terms.detach())} | logged
    return {**found, "gradients": torch.cat([g.flatten() for g in gradients])}


@pytest.mark.parametrize(("name", "norms"), [("yolov8n", 57), ("yolo11n", 81), ("yolov5n", 69)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_outputs_gradients_and_statistics(build, any_device, launches, name, norms, layout):
    model = build(name).to(any_device, memory_format=layout)
    report = assert_as_accurate_as_before(model, torch.rand(2, 3, 96, 128, device=any_device))
    assert report.passed_over == {}
    assert list(report.fused.values()).count("concatenation") >= 8
    # In eval mode, YOLO11's attention adds an NCHW map to a channels-last norm: PyTorch's work.
    unfused = (name, layout) == ("yolo11n", torch.channels_last)
    assert launches.count("norm_act_backward") == 2 * norms - unfused


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_one_image_channels_last_against_stock(build, name, backend):
    """As the trainer runs a last, odd image on a CPU."""
    assert_as_accurate_as_before(
        build(name), torch.rand(1, 3, 192, 256), backend, torch.channels_last
    )


def test_a_quarter_less_is_kept_for_backward(build):
    def kept(model):
        sizes = {}

        def note(t):
            sizes[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
            return t

        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            output = model(torch.rand(4, 3, 512, 512))
        return sum(sizes.values()) if output else 0

    torch.set_num_threads(2)  # with more, a batch this small leaves more maps to PyTorch
    model = build()
    assert 0 < kept(accelerated_copy(model)[0]) < 0.75 * kept(model)


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolov8n-p2", "yolov3-tiny"])
@pytest.mark.parametrize("boxes", [0, 30])
def test_the_loss(build, any_device, launches, name, boxes):
    model, batch = build(name).to(any_device), random_batch(boxes, any_device)
    fast, report = accelerated_copy(model)
    assert report.fused["criterion"] == "detection loss, with CIoU"
    assert "pass the YOLO object itself" in str(report)
    assert_agree(loss_step(fast, batch), loss_step(model, batch), 1e-3)
    launches.clear()
    with torch.inference_mode():  # as validation asks the averaged copy
        averaged = copy.deepcopy(fast).eval()
        averaged.criterion = None
        found = averaged.loss(batch, averaged(batch["img"]))[1]
    # In float32, torch's cross-entropy of an untrained model's tiny scores is 1e-3 out.
    exact = model.eval().double()(batch["img"].double())
    assert_agree(found, model.loss(batch, exact)[1])
    assert launches[-1] == "detection_loss"


@pytest.mark.parametrize("classes", [1, 2, 80, 365])
def test_the_probe_passes_at_any_number_of_classes(build, classes):
    assert "criterion" in rsfast.accelerate(build(classes=classes)).fused


def test_a_loss_in_use_is_fused_and_restored(build, launches):
    model, batch = build(), random_batch()
    expected = loss_step(model, batch)
    for change, fused in ((rsfast.accelerate, True), (rsfast.restore, False)):
        change(model)
        launches.clear()
        assert_agree(loss_step(model, batch), expected, 1e-3)
        assert ("detection_loss" in launches) == fused


@pytest.mark.parametrize(
    "change",
    [
        lambda c: setattr(c.hyp, "box", 1.0),
        lambda c: setattr(c.assigner, "beta", 2.0),
        lambda c: setattr(c, "class_weights", torch.full((1, 1, CLASSES), 2.0)),
        lambda c: setattr(c.bce, "pos_weight", torch.tensor(3.0)),
        lambda c: c.bbox_loss.register_forward_hook(lambda _m, _x, y: (y[0] * 2, y[1])),
        lambda c: setattr(c, "bbox_decode", lambda a, d, f=c.bbox_decode: f(a, d) + 0.1),
    ],
)
def test_a_callback_may_change_the_loss(build, change):
    model, batch = build(), random_batch()
    fast, before = accelerated_copy(model)[0], loss_step(model, batch)
    loss_step(fast, batch)
    for module in (model, fast):
        change(module.criterion)
    expected = loss_step(model, batch)
    assert relative_error(before["gradients"], expected["gradients"]) > 0.01
    assert_agree(loss_step(fast, batch), expected, 1e-3)


def with_iou(loss, tal, patch):
    iou = loss.bbox_iou
    patch.setattr(loss, "bbox_iou", lambda a, b, **_: iou(a, b, xywh=False, DIoU=True))


def with_assigner(**values):
    def edit(loss, tal, patch):
        original = tal.TaskAlignedAssigner.__init__

        def initialise(self, *arguments, **options):
            original(self, *arguments, **options)
            vars(self).update(values)

        patch.setattr(tal.TaskAlignedAssigner, "__init__", initialise)

    return edit


def with_thin_boxes_on_every_level(loss, tal, patch):
    widen = tal.TaskAlignedAssigner.widen_thin_boxes
    patch.setattr(tal.TaskAlignedAssigner, "widen_thin_boxes", lambda *a: 0 * widen(*a))


def with_other_logs(loss, tal, patch):
    call = loss.v8DetectionLoss.__call__
    patch.setattr(loss.v8DetectionLoss, "__call__", lambda *a: (call(*a)[0], {"all": call(*a)[0]}))


def with_other_arguments(loss, tal, patch):
    call = loss.v8DetectionLoss.__call__
    patch.setattr(loss.v8DetectionLoss, "__call__", lambda c, p, b: call(c, p, b["img"].size and b))


def with_a_schedule(loss, tal, patch):
    patch.setattr(loss.v8DetectionLoss, "update", lambda _: None, raising=False)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (with_iou, "other numbers"),
        (with_assigner(topk=13, topk2=13), "other numbers"),
        (with_assigner(stride_val=8), "other numbers"),
        (with_assigner(reg_max=15), "other numbers"),
        (with_thin_boxes_on_every_level, "other numbers"),
        (with_assigner(warm_up=100), "also has warm_up"),
        (with_assigner(use_dfl=True), "also has use_dfl"),
        (with_other_logs, "other numbers"),
        (with_other_arguments, "another interface"),
        (with_a_schedule, "also has update"),
    ],
)
def test_a_release_with_another_loss_keeps_it(
    ultralytics, build, launches, monkeypatch, edit, reason
):
    edit(ultralytics.utils.loss, ultralytics.utils.tal, monkeypatch)
    model, batch = build(), random_batch()
    fast, report = accelerated_copy(model)
    assert reason in report.passed_over["criterion"]
    assert_agree(loss_step(fast, batch), loss_step(model, batch))
    launches.clear()
    fast(batch)
    assert "detection_loss" not in launches

    fast.yaml["box_loss"], fast.criterion = "focal-ciou", None
    with pytest.raises(RuntimeError, match=f"Focal-CIoU needs the fused loss.*{reason}"):
        fast(batch)


@pytest.mark.parametrize("lifts", [True, False])
@pytest.mark.parametrize("name", ["yolov8n", "yolov8n-p2"])
def test_long_thin_boxes(ultralytics, build, launches, monkeypatch, name, lifts):
    """An assigner whose bins reach everywhere lifts no box, as in releases up to 8.4.190."""
    if not lifts:
        with_assigner(reg_max=10_000)(ultralytics.utils.loss, ultralytics.utils.tal, monkeypatch)
    sizes = torch.rand(12, 2) * torch.tensor([0.7, 0.04]) + torch.tensor([0.3, 0.005])
    sizes[::2] = sizes[::2].flip(1)
    batch = random_batch(12) | {"img": torch.rand(2, 3, 544, 544)}
    batch["bboxes"] = torch.cat([sizes / 2 + (1 - sizes) * torch.rand(12, 2), sizes], dim=1)
    model = build(name)
    assert_agree(loss_step(accelerated_copy(model)[0], batch), loss_step(model, batch), 1e-3)
    assert "detection_loss" in launches


@pytest.mark.parametrize(("kind", "title"), [("giou", "GIoU"), ("wiou-v3", "WIoU v3")])
def test_another_box_loss_changes_the_box_term_alone(build, kind, title):
    model, batch = build(), random_batch()
    usual = accelerated_copy(model)[0](batch)[0]
    model.yaml |= {"box_loss": kind, "gamma": 0.5}  # as in rs-featfusenet.yaml
    fast, report = accelerated_copy(model)
    assert report.fused["criterion"] == f"detection loss, with {title}"
    found, again = (fast(batch)[0] for _ in range(2))
    torch.testing.assert_close(found[1:], usual[1:])
    assert found[0] != usual[0]
    assert (again[0] == found[0]) == (kind == "giou")  # WIoU's mean has moved


@pytest.mark.parametrize(
    ("block", "forward"),
    [
        ("Conv", lambda m, x: m.act(m.bn(m.conv(x)) * 1.1)),
        ("Bottleneck", lambda m, x: x - m.cv2(m.cv1(x))),
        ("C2f", lambda m, x: m.cv2(torch.cat([y := m.cv1(x), *[b(y[:, : m.c]) for b in m.m]], 1))),
    ],
)
def test_a_release_with_other_blocks(ultralytics, build, monkeypatch, block, forward):
    monkeypatch.setattr(getattr(ultralytics.nn.modules, block), "forward", forward)
    assert_as_accurate_as_before(build(), torch.rand(2, 3, 96, 96))


@pytest.mark.parametrize(
    ("name", "loss"), [("yolo26n", "E2ELoss"), ("yolov8n-seg", "v8SegmentationLoss")]
)
def test_other_heads_keep_their_loss(ultralytics, name, loss):
    report = rsfast.accelerate(ultralytics.YOLO(f"{name}.yaml"))
    assert report.passed_over == {"model.criterion": f"there is no kernel for {loss}"}


def test_folding_the_norms_afterwards(build):
    model, x = build().eval(), torch.rand(2, 3, 96, 96)
    fast = accelerated_copy(model)[0].fuse(verbose=False)
    with rsfast.use_backend("fused"):
        assert fast.is_fused()
        assert relative_error(fast(x)[0], model(x)[0]) < 1e-5
