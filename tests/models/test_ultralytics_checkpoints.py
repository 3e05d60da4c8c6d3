"""Checkpoints that Ultralytics wrote, in rsfast's models."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import rsfast
from rsfast.models.weights import load_weights
from tests.integrations.helpers import with_random_norms


@pytest.fixture
def save(ultralytics, tmp_path):
    def checkpoint(name="yolov8n", classes=10, bands=3, change=lambda model: None):
        yolo = ultralytics.YOLO(f"{name}.yaml")
        yolo.model = type(yolo.model)(f"{name}.yaml", bands, classes, verbose=False)
        with_random_norms(yolo.model).half().float()
        change(yolo.model)
        yolo.save(tmp_path / "yolo.pt")
        return yolo.model, tmp_path / "yolo.pt"

    return checkpoint


def as_early_releases_built_it(model):
    model.model[9].cv1.act = torch.nn.Identity()


@pytest.mark.parametrize(
    "options",
    [{}, {"classes": 80, "bands": 4}, {"change": as_early_releases_built_it}],
    ids=["plain", "80 classes and 4 bands", "SPPF without an activation"],
)
def test_the_model_gives_ultralytics_outputs(save, options):
    theirs, path = save(**options)
    weights, x = load_weights(path), torch.rand(2, options.get("bands", 3), 64, 96)
    assert weights.names == tuple(theirs.names.values())
    found, expected = weights.model.eval()(x), theirs.eval()(x)[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)


def test_a_fine_tuned_run_with_its_optimiser(ultralytics, save, yolo_data, tmp_path):
    """Its class branch keeps the width that 80 classes gave it."""
    yolo = ultralytics.YOLO(save(classes=80)[1])
    yolo.train(data=yolo_data, epochs=1, imgsz=64, project=tmp_path, plots=False, save_period=1)
    x = torch.rand(1, 3, 64, 64)
    for file in ("epoch0.pt", "best.pt"):
        detector = rsfast.load(yolo.trainer.wdir / file, "cpu")
        assert (detector.names[0], detector.imgsz) == ("airplane", 64)
        torch.testing.assert_close(detector.model(x), yolo.model(x)[0], rtol=1e-4, atol=1e-7)


def test_train_puts_every_tensor_into_rs_featfusenet(save, scenes, tmp_path, monkeypatch, capsys):
    theirs, path = save()
    monkeypatch.setattr(
        "rsfast.training.trainer.Trainer.fit",
        lambda *_: iter([dict.fromkeys(("box", "cls", "dfl"), 0)]),
    )
    result = rsfast.train(scenes, epochs=1, weights=path, imgsz=64, out=tmp_path / "run")
    model = load_weights(result.last).model
    assert model.architecture.name == "rs-featfusenet"
    # Both libraries register their tensors in the same order.
    added = ("pfem", "attention")
    ours = [t for name, t in model.state_dict().items() if not any(a in name for a in added)]
    expected = [t for name, t in theirs.state_dict().items() if ".dfl." not in name]
    assert all(torch.equal(a, b) for a, b in zip(ours, expected, strict=True))
    listed = capsys.readouterr().err.partition("these layers: ")[2].splitlines()[0].split(", ")
    assert all(any(a in name for a in added) for name in listed)


def test_the_command_needs_no_ultralytics(save, scenes, tmp_path):
    script = "import sys; sys.modules['ultralytics'] = None; import rsfast.cli; rsfast.cli.main()"
    options = ["--weights", save(classes=80)[1], "--epochs=1", "--imgsz=64", "--out", tmp_path]
    command = [sys.executable, "-c", script, "train", scenes, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "head.classes.0.2" in done.stderr
    assert "backbone" not in done.stderr


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_nothing_in_the_file_is_run(save, tmp_path):
    path, mark = save()[1], tmp_path / "ran"
    checkpoint = torch.load(path, weights_only=False)
    extras = [Call(exec, (f"open({str(mark)!r}, 'w')",)), np.ones(2), Path("a")]
    torch.save({**checkpoint, "extras": extras}, path)
    assert load_weights(path).model.architecture.name == "yolov8n"
    torch.save({**checkpoint, "extras": Call(os.mkdir, (str(mark),))}, path)
    with pytest.raises(ValueError, match="holds more than a model"):
        load_weights(path)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "yolov8s"}, r"layer 0.conv.weight has the shape \(32, 3, 3, 3\), not \(16,"),
        ({"name": "yolo11n"}, "it has 24 layers, not 23"),
        ({"name": "yolov8n-seg"}, "layer 22 has the class Segment, not Detect"),
        ({"change": lambda m: m.fuse()}, "folded its batch norms"),
        ({"change": lambda m: setattr(m.model[3], "act", torch.nn.ReLU())}, "activation ReLU"),
        ({"change": lambda m: setattr(m.model[12].m[0], "add", True)}, "12.m.0 has the shortcut"),
        ({"change": lambda m: setattr(m.model[11], "f", [6, -1])}, "layer 11 has the input"),
        ({"change": lambda m: setattr(m.model[0].bn, "eps", 0.1)}, "eps 0.1"),
    ],
)
def test_another_architecture_is_refused_with_the_cause(save, options, cause):
    with pytest.raises(ValueError, match=f"yolo.pt is not an Ultralytics YOLOv8n .*{cause}"):
        load_weights(save(**options)[1])


def test_other_and_damaged_files(save, tmp_path):
    model, path = save()
    whole = path.read_bytes()
    for size in (4, 1000, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"yolo\.pt is damaged"):
            load_weights(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(ValueError, match=r"yolo\.pt is damaged"):
        load_weights(path)
    for contents in (model.state_dict(), [1], {"model": 3}):
        torch.save(contents, path)
        with pytest.raises(ValueError, match="not a checkpoint that Ultralytics 8 saved"):
            load_weights(path)
