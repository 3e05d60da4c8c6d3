import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import relative_error
from rsfast.diagnostics.cases import model_case
from rsfast.diagnostics.speed import Contender, Setting
from tests.models.helpers import random_targets


@pytest.fixture
def model():
    return rsfast.create_model("rs-featfusenet", num_classes=3)


def test_the_fused_model_keeps_less_for_backward():
    case, setting = (
        model_case("rs-featfusenet", 2, 128, with_targets=True),
        Setting(torch.device("cpu")),
    )
    fused, eager = (Contender(case, setting, way, "channels-last") for way in ("fused", "eager"))
    assert fused.saved_bytes() <= 0.7 * eager.saved_bytes()


def test_a_batch_without_boxes_trains_the_background(model):
    losses = model(torch.rand(2, 3, 64, 64), torch.zeros(0, 6))
    sum(losses.values()).backward()
    assert (losses["box"], losses["dfl"]) == (0, 0)
    assert losses["cls"] > 0
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_padding_and_order_change_nothing(model):
    images, targets = torch.rand(2, 3, 96, 96), random_targets(9, 2, 3, (96, 96))
    padding = torch.tensor([[0, -1, 0, 0, 0, 0], [7, -1, 5, 5, 40, 40]])
    mixed = torch.cat([targets, padding])[torch.randperm(11)]
    torch.testing.assert_close(model(images, mixed), model(images, targets))


@pytest.mark.parametrize(
    "row",
    [
        [2, 0, 1, 1, 9, 9],
        [0, 3, 1, 1, 9, 9],
        [0, -2, 1, 1, 9, 9],
        [0, 0.5, 1, 1, 9, 9],
        [0, 0, 9, 1, 1, 9],
        [0, 0, 1, 1, 9, float("nan")],
    ],
)
def test_a_bad_target_is_named(model, row):
    with pytest.raises(ValueError, match="image index below 2, a class below 3"):
        model(torch.rand(2, 3, 64, 64), torch.tensor([row]))


def test_nan_in_the_images_reaches_the_loss(model):
    images = torch.rand(2, 3, 64, 64)
    images[0, 0, 5, 5] = float("nan")
    assert sum(model(images, random_targets(5, 2, 3, (64, 64), (8, 40))).values()).isnan()


def test_the_fused_model_has_the_references_loss_and_gradients(model):
    torch.nn.init.normal_(model.attention.mhsa.proj.weight, std=0.05)
    images, targets = torch.rand(2, 3, 160, 160), random_targets(20, 2, 3, (160, 160))
    found = []
    for backend, dtype in [("fused", torch.float32), ("reference", torch.float64)]:
        with rsfast.use_backend(backend):
            loss = sum(model.to(dtype)(images.to(dtype), targets).values())
            gradients = torch.autograd.grad(loss, list(model.parameters()))
        found.append((loss.detach(), torch.cat([g.flatten() for g in gradients])))
    assert max(map(relative_error, *found)) < 1e-4


def test_box_arithmetic_stays_float32_under_autocast(model):
    images = torch.rand(2, 3, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [
            *model(images, random_targets(5, 2, 3, (64, 64), (8, 40))).values(),
            model.eval()(images),
        ]
    assert {t.dtype for t in outputs} == {torch.float32}
