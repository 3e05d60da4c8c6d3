"""Scenes and deep bands through training, validation, prediction and export."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rsfast
from rsfast.data import Sample, open_dataset
from rsfast.evaluation import metrics, parts
from rsfast.inference import Detections
from tests.data.helpers import pixels_of, write_raster
from tests.data.test_scene_labels import feature, write_layer
from tests.ops.helpers import random_boxes
from tests.pipeline.helpers import QUICK

pytestmark = pytest.mark.xdist_group("trained")


@pytest.fixture(scope="module")
def mosaic(trained, tmp_path_factory):
    """The 40 held-out images as one 11-bit scene, with its labels on the map."""
    dataset, folder = open_dataset(trained.folder / "scenes"), tmp_path_factory.mktemp("mosaic")
    pixels, features = np.zeros((5 * 96, 8 * 96, 3), np.uint16), []
    for index, sample in enumerate(dataset.split("val")):
        y, x = np.multiply(divmod(index, 8), 96)
        pixels[y : y + 96, x : x + 96] = Image.open(sample.image)
        rows = zip(sample.boxes + np.tile([x, y], 2), sample.labels, strict=True)
        features += [feature(box, {"class": dataset.names[label]}) for box, label in rows]
    write_layer(folder / "scene.geojson", features)
    return write_raster(folder / "scene.tif", pixels * 8)


def test_a_mosaic_scores_as_its_images_do(run, trained, mosaic):
    status, out, err = run(
        "val", mosaic.parent, "--weights", trained.best, "--json", "--out", "plots"
    )
    assert (status, json.loads(out)["images"], "60/60 tiles" in err) == (0, 1, True)
    assert json.loads(out)["map50"] > trained.metrics.map50 - 0.08


@pytest.mark.parametrize("zoom", [0.8, 3])
def test_the_scale_brings_another_resolution_to_the_models(trained, mosaic, zoom):
    detector, image = rsfast.load(trained.best), Image.fromarray(pixels_of(mosaic)[:200, :400])
    usual = detector.predict(image, 0.4)
    found = detector.predict(
        image.resize((round(400 * zoom), round(200 * zoom))), 0.2, scale=1 / zoom
    )
    ious = pytest.importorskip("torchvision.ops").box_iou(usual.boxes, found.boxes / zoom)
    assert len(usual) > 10
    assert (ious.amax(1) > 0.6).float().mean() > 0.9
    assert len(detector.predict(image, 0.4, scale="fit")) < len(usual) / 2


def test_predict_writes_every_kind_of_file(run, trained, mosaic, tmp_path):
    outs = [
        part
        for name in ("a.geojson", "b.gpkg", "c.json", "d.csv", "e.png")
        for part in ("--out", name)
    ]
    status, out, _ = run("predict", mosaic, "--weights", trained.best, *outs, "--json")
    [record] = json.loads(out)
    count = len(record["detections"])
    assert (status, len(record["files"]), Image.open("e.png").size) == (0, 5, (768, 480))
    assert len(json.loads((tmp_path / "a.geojson").read_text())["features"]) == count > 80
    assert len((tmp_path / "d.csv").read_text().splitlines()) == 1 + count


def test_the_default_precision_and_bfloat16_cost_little(trained):
    found = [
        rsfast.evaluate(
            rsfast.load(trained.best, precision=name), trained.folder / "scenes", "val"
        ).map50
        for name in ("float32", "auto", "bfloat16")
    ]
    assert max(found) - min(found) < 0.01


@pytest.mark.usefixtures("no_pictures")
def test_one_deep_scene_of_many_bands_trains_resumes_and_keeps_its_scaling(mosaic, tmp_path):
    colours = pixels_of(mosaic)[:192, :288].astype(np.float32)
    write_raster(tmp_path / "data/scene.tif", np.dstack([colours * 10, colours[..., :2] / 100 - 5]))
    (tmp_path / "data/scene.geojson").write_bytes(mosaic.with_suffix(".geojson").read_bytes())
    options = QUICK | {"epochs": 2, "bands": "all", "model": "yolov8n"}
    with pytest.warns(UserWarning, match="lie outside"):  # noqa: PT031
        whole = rsfast.train(tmp_path / "data", out=tmp_path / "whole", **options)
        rsfast.train(tmp_path / "data", out=tmp_path / "parts", until=lambda _: True, **options)
        resumed = rsfast.train(out=tmp_path / "parts", resume=True, **options)
    assert whole.last.read_bytes() == resumed.last.read_bytes()
    detector = rsfast.load(whole.last)
    (*_, (low, high), _, (least, most)), weights = detector.weights.scaling, detector.weights
    assert (len(detector.bands), weights.scale, weights.fits_up_to) == (5, 1, 0)
    assert (300 < low < 700 < 2000 < high < 2551, -5 < least < most < -2.4) == (True, True)
    with pytest.raises(ValueError, match="has 3 bands, and so no band 4"):
        detector.predict(mosaic)


def test_a_scene_scores_the_same_in_parts(monkeypatch):
    truth = (random_boxes(400) + torch.randint(900, (400, 2)).repeat(1, 2)).double()
    boxes = torch.cat(
        [truth + 3 * torch.randn(400, 4).abs() * torch.tensor([-1, -1, 1, 1]) for _ in range(3)]
    )
    found = [Detections(boxes, torch.rand(1200), torch.randint(2, (1200,)), ("a", "b"))]
    sample = Sample(
        Path("unused"),
        truth[:300].numpy(),
        np.arange(300) % 2,
        np.column_stack([truth[300:350], np.arange(50) % 2]),
    )
    whole = metrics.score(found, [sample], ("a", "b"))
    monkeypatch.setattr(parts, "MOST_PAIRS", 0)
    assert len(parts.independent_parts(metrics._claims(found, ("a", "b"), 9999)[0], sample)) > 5
    assert metrics.score(found, [sample], ("a", "b")) == whole
    assert whole.map50 > 0.1


def test_two_processes_share_the_files_and_give_the_same_result(run, trained, mosaic, tmp_path):
    for name in "abc":
        write_raster(
            tmp_path / f"in/{name}.tif", pixels_of(mosaic)[: 90 + 80 * "abc".index(name), :99]
        )
    (tmp_path / "in/b2.tif").write_text("no image")
    arguments = [
        "predict",
        "in",
        "--weights",
        trained.best,
        "--json",
        "--out",
        "all.geojson",
        "--device",
        "cpu",
    ]
    status, out, _ = run(*arguments)
    alone = (tmp_path / "all.geojson").rename(tmp_path / "alone").read_text()
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    shared = subprocess.run(
        [*launcher, "--nproc-per-node", "2", "-m", "rsfast", *arguments],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (status, shared.returncode, shared.stdout) == (1, 1, out), shared.stderr
    assert shared.stderr.count("b2.tif cannot be read") == 1
    assert (tmp_path / "all.geojson").read_text() == alone


def test_export_gives_a_model_that_needs_only_its_metadata(run, trained):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert run("export", "--weights", trained.best, "--out", "a/m.onnx")[0] == 0
    session = onnxruntime.InferenceSession("a/m.onnx")
    facts = {
        key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()
    }
    assert [item.shape for item in (*session.get_inputs(), *session.get_outputs())] == [
        ["batch", 3, "height", "width"],
        ["batch", 4 + len(facts["names"]), "anchors"],
    ]
    image = Image.open(next((trained.folder / "scenes").rglob("*.jpg")))
    assert image.size == (facts["imgsz"],) * 2
    [[output]] = session.run(None, {"images": np.float32(image).transpose(2, 0, 1)[None] / 255})
    label, anchor = np.unravel_index(output[4:].argmax(), output[4:].shape)
    (x1, y1, x2, y2), score, name = (
        rsfast.load(trained.best, precision="float32").predict(image).rows()[0]
    )
    assert (facts["names"][label], output[4 + label, anchor]) == (
        name,
        pytest.approx(score, abs=1e-4),
    )
    assert output[:2, anchor] == pytest.approx([(x1 + x2) / 2, (y1 + y2) / 2], abs=1)
