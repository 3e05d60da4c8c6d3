import gzip
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import rsfast
from rsfast.inference.detections import Options
from rsfast.models.weights import Weights, copy_fitting_tensors, load_weights, save_weights

# Files of each format version: their metadata, their tensors' names and shapes, and their output.
# The values come from `filled`, which keeps these a few kilobytes.
FORMATS = sorted(Path(__file__).parent.glob("format*.json.gz"))


def filled(name, shape):
    if name.endswith("num_batches_tracked"):
        return torch.tensor(7)
    steps = torch.arange(math.prod(shape), dtype=torch.int64) + sum(name.encode())
    if name == "head.sizes":
        return (steps * 997 % 50_000 + 9_000).reshape(shape)
    values = ((steps * steps * 31 + steps * 17) % 1009 / 504 - 1).reshape(shape).float()
    if len(shape) > 1:
        if re.match(r"backbone\.(stages|extras)|neck\.\d|head\.\w+\.\d\.conv", name):
            values /= 4  # or SSD's outputs would saturate
        return values * 2 / math.prod(shape[1:]) ** 0.5
    return values * 0.2 + (1 if name.endswith(("running_var", "weight", "deviation")) else 0)


def probe(model):
    side = max(64, model.LEAST_SIDE)
    bands = model.architecture.in_channels
    output = model.eval()(filled("image", [bands, side, side]).mul(30).sin().abs()[None])[0]
    return output[:, ::7] if side == 64 else torch.cat([output[:, ::97], output[:, -40:]], dim=1)


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
def test_every_format_version_opens_and_gives_its_output(tmp_path, stored):
    record = json.loads(gzip.decompress(stored.read_bytes()))
    tensors = {name: filled(name, shape) for name, shape in record["shapes"].items()}
    safetensors.torch.save_file(tensors, tmp_path / "old.safetensors", record["metadata"])
    detector = rsfast.load(tmp_path / "old.safetensors", "cpu")
    assert (detector.names, detector.imgsz) == (("ship", "storage tank"), 320)
    assert list(detector.bands) == record.get("bands", ["red", "green", "blue"])
    assert list(map(list, detector.weights.scaling)) == record.get("scaling", [[0, 255]] * 3)
    assert [detector.weights.scale, detector.weights.fits_up_to] == record.get("framing", [1, 2048])
    torch.testing.assert_close(
        probe(detector.model), torch.tensor(record["output"]), rtol=1e-4, atol=1e-4
    )


@pytest.fixture
def saved(tmp_path):
    model = rsfast.create_model("rs-featfusenet", 2, esha_residual=False).place(torch.device("cpu"))
    save_weights(Weights(model, ("é", "b"), 96), tmp_path / "w.safetensors")
    return model, tmp_path / "w.safetensors"


def test_round_trip(saved):
    model, path = saved
    loaded = load_weights(path)
    assert (loaded.names, loaded.imgsz, loaded.model.architecture) == (
        ("é", "b"),
        96,
        model.architecture,
    )
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert all(p.requires_grad for p in loaded.model.parameters())
    assert [p.name for p in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize(
    "damage", ["truncated", "bit flipped", "pickle", "foreign", "tensor missing", "newer"]
)
def test_a_bad_file_is_refused_by_name(saved, damage):
    model, path = saved
    with safetensors.safe_open(path, "pt") as file:
        metadata, tensors = (
            file.metadata(),
            {k: t.contiguous() for k, t in model.state_dict().items()},
        )
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:-1000])
    elif damage == "bit flipped":
        content = bytearray(path.read_bytes())
        content[-1000] ^= 1
        path.write_bytes(content)
    elif damage == "pickle":
        torch.save(tensors, path)
    elif damage == "tensor missing":
        safetensors.torch.save_file(dict(list(tensors.items())[1:]), path, metadata)
    else:
        safetensors.torch.save_file(
            tensors, path, {"rsfast": '{"format": 99}'} if damage == "newer" else None
        )
    with pytest.raises(
        ValueError,
        match=rf"w\.safetensors {'has format 99' if damage == 'newer' else 'is damaged'}",
    ):
        load_weights(path)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    model, path = saved
    before = path.read_bytes()

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_weights(Weights(model, ("c", "d"), 64), path)
    assert path.read_bytes() == before
    assert len(list(path.parent.iterdir())) == 1


def test_every_tensor_that_fits_is_copied_and_the_rest_are_listed():
    source, target = (
        rsfast.create_model("yolov8n", 3, in_channels=4),
        rsfast.create_model("rs-featfusenet", 5),
    )
    fresh = copy_fitting_tensors(Weights(source, tuple("abc"), 64), target, tuple("defgh"))
    reshaped = {n for n in fresh if ".pfem." not in n and not n.startswith("attention.")}
    last_layers = {f"head.classes.{i}.2.{p}" for i in range(3) for p in ("weight", "bias")}
    assert reshaped == {"backbone.stem.0.conv.weight", *last_layers}
    assert torch.equal(target.neck.fine.m[0].cv1.conv.weight, source.neck.fine.m[0].cv1.conv.weight)


@pytest.mark.parametrize("options", [{"name": "yolov8n"}, {"name": "ssd", "backbone": "resnet18"}])
def test_classes_keep_their_outputs_by_name(options):
    source, target = (rsfast.create_model(num_classes=n, **options).eval() for n in (3, 4))
    with torch.no_grad():
        for parameter in source.head.classes.parameters():
            parameter.add_(torch.randn_like(parameter))
    weights = Weights(source, ("ship", "storage tank", "car"), 320)
    assert copy_fitting_tensors(weights, target, ("Storage_Tank", "new", "car", "ship")) == []
    images = torch.rand(1, 3, 320, 320)
    theirs, ours = (model.predictions(images).class_logits for model in (source, target))
    order = [0, 4, 1, 3] if source.HAS_BACKGROUND else [3, 0, 2]
    torch.testing.assert_close(ours[..., order], theirs, rtol=1e-4, atol=1e-4)


def test_the_stored_scaling_is_applied(saved):
    model, path = saved
    save_weights(Weights(model, ("a", "b"), 32, scaling=((0, 255), (50, 150), (0, 100))), path)
    detector = rsfast.load(path)
    pixels = detector.open(np.full((32, 32, 3), 100, np.uint8), Options()).read()
    assert pixels[0, 0].tolist() == [100, 128, 255]


def test_weights_that_are_not_finite_are_never_saved(saved):
    model, path = saved
    before = path.read_bytes()
    model.backbone.stem[0].bn.running_var[0] = math.inf
    with pytest.raises(FloatingPointError, match=r"stem\.0\.bn\.running_var"):
        save_weights(Weights(model, ("a", "b"), 64), path)
    assert path.read_bytes() == before
