"""The models compile without a graph break, and export to standard ONNX with free sizes."""

import pytest
import torch

import rsfast
from rsfast.inference import Detector
from rsfast.models.architecture import HOSTS
from rsfast.models.weights import Weights
from tests.models.helpers import random_targets

MODELS = [
    pytest.param("fessd", {"backbone": "resnet18"}, id="fessd on resnet18"),
    *(
        pytest.param(name, {}, id=name, marks=pytest.mark.slow)
        for name in ("fessd", "rs-featfusenet-p2", *(f"{host}-esha-pfem" for host in HOSTS))
    ),
]
pytestmark = pytest.mark.parametrize(("name", "options"), MODELS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(name, options, dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = rsfast.create_model(name, 3, **options).eval()
    for key, parameter in model.named_parameters():
        if key.endswith(("gamma", "proj.weight")):
            parameter.data.normal_(0, 0.1)
    free = {0: "batch", 2: "height", 3: "width"}
    example = (torch.rand(2, 3, 384, 448),)
    shapes = {"dynamic_shapes": (free,)} if dynamo else {"dynamic_axes": {"x": free}}
    torch.onnx.export(
        model, example, tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo, **shapes
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for shape in [(1, 3, model.IMGSZ, model.IMGSZ), (3, 3, 301, 419)]:
        images = torch.rand(shape)
        (found,) = session.run(None, {"x": images.numpy()})
        with torch.no_grad():
            torch.testing.assert_close(torch.from_numpy(found), model(images), rtol=1e-3, atol=1e-4)


def test_export(name, options, tmp_path):
    """It checks itself on two more sizes, and raises if ONNX Runtime differs."""
    pytest.importorskip("onnxruntime")
    model = rsfast.create_model(name, 2, **options)
    for key, parameter in model.named_parameters():
        if key.endswith(("gamma", "proj.weight")):
            parameter.data.normal_(0, 0.1)
    detector = Detector(Weights(model, ("a", "b"), model.IMGSZ))
    assert rsfast.export(detector, tmp_path / "m.onnx") < 1e-4


def test_compile(name, options):
    torch.compiler.reset()
    model = rsfast.create_model(name, 3, **options)
    inputs = torch.rand(1, 3, 320, 320), random_targets(9, 1, 3, (320, 320))
    found = torch.compile(model, backend="eager", fullgraph=True)(*inputs)
    torch.testing.assert_close(found, model(*inputs), rtol=1e-4, atol=0)
