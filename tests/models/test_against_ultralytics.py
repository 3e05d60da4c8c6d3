"""With the same weights, the hosts give Ultralytics' outputs, loss and gradients."""

from types import SimpleNamespace

import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import relative_error
from rsfast.models import architecture
from tests.models.helpers import random_targets

CLASSES, BATCH, HEIGHT, WIDTH = 5, 3, 192, 224


HOSTS = {
    "yolov8n": "yolov8n",
    "yolov5n": "yolov5n",
    "yolov3-tiny": "yolov3-tiny",
    "ghostnet": "yolov8n-ghost",
    "rs-featfusenet-s": "yolov8s",
    "rs-featfusenet-p2": "yolov8n-p2",
}


def their_model(ultralytics, classes=CLASSES, name="yolov8n"):
    model = ultralytics.nn.tasks.DetectionModel(f"{name}.yaml", nc=classes, verbose=False)
    model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)
    return model


def tensors_of(model):
    """Both libraries register their tensors in the same order."""
    return [t for name, t in model.state_dict(keep_vars=True).items() if ".dfl." not in name]


@pytest.fixture
def name():
    return "yolov8n"


@pytest.fixture
def pair(ultralytics, name, monkeypatch):
    bare = architecture.Variant(architecture.variant_of(name).host, frozenset())
    monkeypatch.setattr(architecture, "variant_of", lambda _: bare)
    theirs = their_model(ultralytics, name=HOSTS[name])
    ours = rsfast.create_model(name, CLASSES, box_loss="ciou")
    with torch.no_grad():
        for branch in theirs.model[-1].cv2:  # boxes of a trained model's sizes, so that many match
            branch[-1].bias.copy_(-0.7 * torch.arange(16.0).repeat(4))
        for source, target in zip(tensors_of(theirs), tensors_of(ours), strict=True):
            if source.dim() == 1:
                source.add_(0.3 * torch.rand_like(source))
            assert source.shape == target.shape
            target.copy_(source)
    return theirs, ours


@pytest.mark.parametrize("name", HOSTS)
def test_outputs(pair):
    images = torch.rand(BATCH, 3, HEIGHT, WIDTH)
    for model in pair:  # running statistics of these images, or they would hardly matter
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model.train()(images)
    theirs, ours = (model.eval()(images) for model in pair)
    assert ours[:, :4].std(0).mean() > 0.01
    torch.testing.assert_close(ours[:, :4], theirs[0][:, :4], rtol=1e-4, atol=1e-2)
    torch.testing.assert_close(ours[:, 4:], theirs[0][:, 4:], rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "count", "sides"),
    [
        *(
            ("yolov8n", *case)
            for case in [(0, (2, 90)), (12, (20, 120)), (60, (2, 20)), (150, (2, 90))]
        ),
        *((name, 40, (2, 90)) for name in list(HOSTS)[1:]),
    ],
)
def test_loss_and_gradients(pair, count, sides):
    theirs, ours = pair
    images, targets = (
        torch.rand(BATCH, 3, HEIGHT, WIDTH),
        random_targets(count, BATCH, CLASSES, (WIDTH, HEIGHT), sides),
    )
    targets = targets[targets[:, 0].argsort(stable=True)]
    low, high = targets[:, 2:4], targets[:, 4:]
    boxes = torch.cat([(low + high) / 2, high - low], dim=1) / torch.tensor([WIDTH, HEIGHT] * 2)
    expected = (
        theirs.loss(
            {"img": images, "batch_idx": targets[:, 0], "cls": targets[:, 1:2], "bboxes": boxes}
        )[0]
        / BATCH
    )
    with rsfast.use_backend("fused"):
        found = torch.stack(list(ours(images, targets).values()))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)

    expected.sum().backward()
    found.sum().backward()
    pairs = [
        (a.grad, b.grad)
        for a, b in zip(tensors_of(ours), tensors_of(theirs), strict=True)
        if b.grad is not None
    ]
    assert (
        relative_error(
            *(torch.cat([g.flatten() for g in side]) for side in zip(*pairs, strict=True))
        )
        < 1e-3
    )


@pytest.mark.parametrize("classes", [1, 80, 150])
def test_head_widths_and_initial_biases(ultralytics, classes):
    theirs, ours = their_model(ultralytics, classes), rsfast.create_model("yolov8n", classes)
    assert [t.shape for t in tensors_of(ours)] == [t.shape for t in tensors_of(theirs)]
    head = theirs.model[-1]
    for a, b in zip([*ours.head.boxes, *ours.head.classes], [*head.cv2, *head.cv3], strict=True):
        torch.testing.assert_close(a[-1].bias, b[-1].bias)
