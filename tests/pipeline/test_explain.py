"""Grad-CAM on models that are not trained. test_end_to_end.py has one that is."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rsfast
from rsfast.inference import Detector
from rsfast.models.summary import blocks_of
from rsfast.models.weights import Weights

IMAGE = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)


def detector_of(name, imgsz=96, **options):
    model = rsfast.create_model(name, 2, **options)
    for layer in model.modules():  # with fresh statistics, the maps would all but vanish
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.rand(2, 3, imgsz, imgsz))
    return Detector(Weights(model.requires_grad_(False), ("ship", "plane"), imgsz))


@pytest.mark.parametrize("layer", ["backbone.fine", "backbone.middle.1.m.0.cv1.bn"])
def test_against_the_definition(layer):
    detector, kept = detector_of("rs-featfusenet"), []
    with rsfast.use_backend("fused"), torch.inference_mode():
        found = rsfast.explain(detector, IMAGE, layer, conf=1)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in detector.model.modules())

    detector.model.get_submodule(layer).register_forward_hook(lambda *call: kept.append(call[2]))
    with rsfast.use_backend("reference"):
        images = (torch.from_numpy(IMAGE).permute(2, 0, 1)[None] / 255).requires_grad_()
        best = detector.model(images)[0, 4:].max()
    (gradient,) = torch.autograd.grad(best.logit(), kept)
    cam = (gradient.mean((2, 3), keepdim=True) * kept[0]).sum(1, keepdim=True).relu()
    cam = F.interpolate(cam, (64, 96), mode="bilinear")[0, 0]
    torch.testing.assert_close(found.found.scores, best[None])
    torch.testing.assert_close(found.heat, cam / cam.max(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("yolov3-tiny-esha", {}),
        ("mobilenetv3", {}),
        ("fessd", {"backbone": "resnet18", "imgsz": 300}),
    ],
)
def test_the_layers_that_info_lists_and_their_parents(name, options):
    detector = detector_of(name, **options)
    layers = [path for path, _ in blocks_of(detector.model)][::9]
    peaks = []
    for layer in [*layers, "backbone", "neck", "head", "head.classes"]:
        heat = rsfast.explain(detector, IMAGE, layer, name="plane", conf=1).heat
        assert heat.shape == IMAGE.shape[:2]
        assert heat.min() >= 0
        peaks.append(heat.max().item())
    # A layer that the box does not depend on, or that speaks against it everywhere, stays cold.
    assert set(peaks) <= {0, 1}
    assert sum(peaks) >= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "attention.mhsa.qkv"}, "no map"),
        ({"layer": "attention.ema.conv1x1"}, "no map"),
        ({"layer": "box_loss"}, "no map"),
        ({"layer": ""}, "no layer"),
        ({"name": "cat"}, "ship, plane"),
        ({"conf": 2}, "between 0 and 1"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        rsfast.explain(detector_of("rs-featfusenet"), IMAGE, **options)
