"""What holds for every family of detectors."""

import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import relative_error, results
from rsfast.models.architecture import HOSTS
from rsfast.models.weights import Weights, load_weights, save_weights
from tests.models.helpers import random_targets
from tests.ops.helpers import Call

MODELS = {
    **{name: {} for name in (*(f"{host}-esha-pfem" for host in HOSTS[1:]), "rs-featfusenet-p2")},
    "yolov8n": {"box_loss": "wiou-v3"},
    "ssd": {},
    "fessd": {"backbone": "resnet18"},
}
pytestmark = pytest.mark.parametrize("name", MODELS)


def build(name, bands=3):
    return rsfast.create_model(name, 4, bands, **MODELS[name])


def odd_images(model, batch, bands=3):
    return torch.rand(batch, bands, model.LEAST_SIDE + 39, model.LEAST_SIDE + 18)


def test_any_size_and_bands_and_a_round_trip(name, tmp_path):
    model = build(name, bands=5).eval()
    save_weights(Weights(model, tuple("abcd"), 320), tmp_path / "w")
    loaded, images = load_weights(tmp_path / "w").model.eval(), odd_images(model, 1, 5)
    with torch.no_grad():
        output = model(images)
        assert torch.equal(loaded(images), output)
    assert loaded.architecture == model.architecture
    assert output.shape[:2] == (1, 8)
    assert (output[:, 2:] > 0).all()
    assert (output[:, 4:] < 0.1).all()


def test_a_batch_without_boxes_gives_every_parameter_a_gradient(name):
    model = build(name)
    with rsfast.use_backend("fused"):
        losses = model(odd_images(model, 1), torch.zeros(0, 6))
        sum(losses.values()).backward()
    assert tuple(losses) == model.LOSS_NAMES
    assert losses["cls"] > 0 == losses["box"]
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    listed = [p for parameters, _ in model.learning_rates() for p in parameters]
    assert sorted(map(id, listed)) == sorted(map(id, model.parameters()))


def test_the_kernels_give_the_references_loss_and_gradients(name):
    model = build(name)
    images = odd_images(model, 1 if model.LEAST_SIDE > 100 else 6)
    targets = random_targets(12, len(images), 4, images.shape[:1:-1], (8, 40))
    step = Call(model, lambda m, x: torch.stack(list(m(x, targets).values())))
    found, expected = (results(step, [images], backend) for backend in ("fused", "reference"))
    torch.testing.assert_close(found["output"], expected["output"], rtol=1e-4, atol=0)
    keys = [key for key in found if key.startswith("gradient of inner")]
    gradients = (torch.cat([side[key].flatten() for key in keys]) for side in (found, expected))
    # A ReLU or a max-pool that rounding tips the other way moves a whole path of the gradient.
    has_kinks = name in ("ssd", "fessd", "mobilenetv3-esha-pfem", "yolov3-tiny-esha-pfem")
    assert relative_error(*gradients) < (2e-2 if has_kinks else 1e-3)


def test_16_bits_and_an_empty_batch(name):
    """Under autocast as the trainer runs it, and cast whole."""
    model = build(name) if name != "ssd" else rsfast.create_model(name, 4, backbone="resnet18")
    images = odd_images(model, 1 if model.LEAST_SIDE > 100 else 4)
    targets = random_targets(12, len(images), 4, images.shape[:1:-1], (8, 40))
    with rsfast.use_backend("fused"):
        exact = model(images, targets)
        with torch.autocast("cpu", torch.bfloat16):
            found = model(images.bfloat16(), targets)
        sum(found.values()).backward()
        with torch.no_grad():
            output = model.eval().bfloat16()(images.bfloat16())
            assert model.float()(images[:0]).shape == (0, *output.shape[1:])
    torch.testing.assert_close(found["cls"], exact["cls"], rtol=0.1, atol=0)
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert output.dtype is torch.float32
    assert output.isfinite().all()
