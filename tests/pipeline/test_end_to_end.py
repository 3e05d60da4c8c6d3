"""A trained detector, through the Python API and the command line."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import rsfast
from rsfast.data import Sample, open_dataset
from rsfast.data.synthetic import write_scenes
from rsfast.evaluation import Validation
from rsfast.models import MODEL_NAMES

pytestmark = pytest.mark.xdist_group("trained")


@pytest.fixture
def held_out(trained):
    return open_dataset(trained.folder / "scenes").split("val")


def test_the_model_learns_and_the_run_records_it(trained):
    assert trained.metrics.map50 > 0.85
    rows = list(csv.DictReader((trained.folder / "metrics.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows] == [epoch.epoch for epoch in trained.history]
    assert max(float(row["map50_95"]) for row in rows) == pytest.approx(
        trained.metrics.map50_95, abs=1e-5
    )


def test_the_runs_folder_explains_itself(trained):
    settings, figures = (
        json.loads((trained.folder / f"{name}.json").read_text())
        for name in ("settings", "metrics")
    )
    assert (settings["model"], settings["imgsz"], settings["seed"]) == ("rs-featfusenet", 96, 0)
    assert figures["classes"]["ship"]["f1"] == trained.metrics.classes["ship"].f1 > 0.5
    for name in ("curves", "pr_curves", "confusion_matrix", "predictions"):
        assert Image.open(trained.folder / f"{name}.png").convert("L").entropy() > 0.3


def test_the_same_data_in_other_formats_and_spellings_scores_the_same(run, trained, tmp_path):
    data, results = trained.folder / "scenes", []
    run("data", data, "--split", "val", "--to", "coco", "--out", "coco")
    path = tmp_path / "coco/annotations/instances_val.json"
    document = json.loads(path.read_text().replace("storage tank", "Storage_Tank"))
    path.write_text(json.dumps(document | {"categories": document["categories"][::-1]}))
    run("data", "coco", "--split", "val", "--to", "yolo", "--out", "yolo")
    for folder in ("coco", "yolo"):
        out = run("val", folder, "--weights", trained.best, "--json", "--out", f"{folder} plots")[1]
        results.append(json.loads(out)["map50_95"])
    assert results == pytest.approx([trained.metrics.map50_95] * 2, abs=1e-4)
    assert (tmp_path / "yolo plots/pr_curves.png").exists()
    status, _, err = run("val", "yolo", "--weights", trained.best, "--out", trained.folder)
    assert (status, "already holds results" in err) == (1, True)


def test_boxes_are_in_the_sources_pixels(trained, held_out, tmp_path):
    """The scenes three times as large, on a wider canvas that the model sees at their own scale."""
    detector, samples = rsfast.load(trained.best), []
    detector.imgsz = 120
    for sample in held_out[:15]:
        canvas = Image.new("RGB", (360, 288), (110, 120, 85))
        canvas.paste(Image.open(sample.image).resize((288, 288)), (72, 0))
        canvas.save(path := tmp_path / sample.image.name)
        samples.append(Sample(path, sample.boxes * 3 + [72, 0, 72, 0], sample.labels))
    assert Validation(detector, samples, detector.names)().map50 > 0.7


def test_paths_arrays_and_pil_images_give_the_same_detections(trained, held_out):
    detector, path = rsfast.load(trained.best), held_out[0].image
    first, *others = (
        detector.predict(s) for s in (path, Image.open(path), np.asarray(Image.open(path)))
    )
    assert len(first) > 0
    assert torch.equal(first.scores, first.scores.sort(descending=True).values)
    assert all(other.rows() == first.rows() for other in others)
    assert detector.predict(np.zeros((1, 500), np.uint8), conf=1).boxes.shape == (0, 4)


def test_val_repeats_the_trainings_figure(run, trained):
    arguments = ("val", trained.folder / "scenes", "--weights", trained.best, "--split", "val")
    status, out, _ = run(*arguments, "--json")
    assert status == 0
    assert json.loads(out)["map50_95"] == pytest.approx(trained.metrics.map50_95, abs=1e-4)
    text = run(*arguments, "--max-detections", 100)[1]
    assert f"{json.loads(out)['map50']:.3f}" in text
    assert all(part in text for part in ("COCO's protocol", "up to 100 ", "Recall", "small"))


def test_predict_draws_the_boxes(run, trained, held_out, tmp_path):
    status, out, _ = run(
        "predict", held_out[0].image, "--weights", trained.best, "--out", "a/b.png", "--json"
    )
    x1, _, _, y2 = json.loads(out)[0]["detections"][0]["box"]
    before, after = (np.asarray(Image.open(p)) for p in (held_out[0].image, tmp_path / "a/b.png"))
    assert (status, before.shape) == (0, after.shape)
    assert after[int(y2) - 2, int(x1)].max() == 255 != before[int(y2) - 2, int(x1)].max()


def test_predict_goes_on_past_a_bad_file_and_never_replaces_its_input(
    run, trained, held_out, tmp_path
):
    (folder := tmp_path / "in [x]").mkdir()
    (folder / "a.jpg").write_text("not an image")
    shutil.copy(held_out[0].image, folder / "b.JPG")
    status, _, err = run("predict", folder, "--weights", trained.best)
    assert (status, [p.name for p in (tmp_path / "runs/predict").iterdir()]) == (1, ["b.JPG"])
    assert "a.jpg" in err
    status, _, err = run("predict", folder, "--weights", trained.best, "--out", folder)
    assert (status, (folder / "b.JPG").read_bytes()) == (1, held_out[0].image.read_bytes())
    assert "would replace" in err


def test_train_prints_json_alone_on_stdout(run, scenes):
    status, out, err = run("train", scenes, "--epochs", 1, "--imgsz", 64, "--json")
    assert (status, json.loads(out)["best"]) == (0, "runs/train/best.safetensors")
    assert "epoch 1/1" in err


def test_fessd_goes_through_every_command(run, tmp_path):
    write_scenes(tmp_path / "few", 5, 96)
    arguments = ("--model", "fessd", "--backbone", "resnet18", "--gamma", 1.5, "--epochs", 1)
    status, out, err = run("train", "few", *arguments, "--json")
    result, best = json.loads(out), "runs/train/best.safetensors"
    assert (status, result["history"][0]["dfl"], "dfl" in err) == (0, None, False)
    detector = rsfast.load(best)
    assert (detector.imgsz, detector.model.architecture.gamma) == (300, 1.5)
    metrics = json.loads(run("val", "few", "--weights", best, "--split", "val", "--json")[1])
    assert metrics["map50"] == pytest.approx(result["metrics"]["map50"])
    Image.effect_noise((500, 120), 50).save("strip.png")
    usual, tight, loose = (len(detector.predict("strip.png", 0, iou)) for iou in (None, 0.45, 0.7))
    assert usual == tight < loose
    for command in ("predict", "explain"):
        assert run(command, "strip.png", "--weights", best)[0] == 0
        assert Image.open(f"runs/{command}/strip.png").size == (500, 120)
    run("train", "few", "--weights", best, "--model", "ssd-sam", "--epochs", 1, "--out", "next")
    assert rsfast.load("next/best.safetensors").model.architecture.backbone == "resnet18"


def test_the_heat_is_on_the_objects_of_the_class_that_is_explained(trained, held_out):
    detector, shares = rsfast.load(trained.best), []
    for sample in held_out[:12]:
        name = detector.names[sample.labels[0]]
        explanation = rsfast.explain(detector, sample.image, name=name.upper())
        assert {found for *_, found in explanation.found.rows()} == {name}
        inside = torch.zeros_like(explanation.heat, dtype=torch.bool)
        for x1, y1, x2, y2 in explanation.found.boxes.round().int().tolist():
            inside[y1:y2, x1:x2] = True
        shares.append(explanation.heat[inside].mean() / explanation.heat.mean())
    assert torch.stack(shares).median() > 2


def test_explain_draws_the_heat_and_names_a_mistake(run, trained, held_out):
    arguments = ("explain", held_out[0].image, "--weights", trained.best, "--out", "heat.png")
    status, out, _ = run(*arguments, "--layer", "neck.fine", "--json")
    found = rsfast.load(trained.best).predict(held_out[0].image)
    assert (status, len(json.loads(out)[0]["detections"])) == (0, len(found))
    before, after = (np.asarray(Image.open(p), float) for p in (held_out[0].image, "heat.png"))
    assert np.abs(after - before).mean() > 20
    assert "Is it neck.fine?" in run(*arguments, "--layer", "neck.fin")[2]
    assert "storage tank" in run(*arguments, "--class", "cat")[2]


def test_info_lists_every_model(run):
    listed = {row["model"]: row for row in json.loads(run("info", "--classes", 7, "--json")[1])}
    assert tuple(listed) == MODEL_NAMES
    assert (listed["fessd"]["imgsz"], listed["ghostnet"]["imgsz"]) == (300, 640)
    assert "neck.0.fpam" in run("info", "fessd", "--backbone", "resnet18")[1]


def test_info_check_and_bench(run):
    info = json.loads(run("info", "yolov8n", "--classes", 20, "--json")[1])
    assert (info["parameters"], round(info["gflops"], 2)) == (3_014_732, 8.10)
    assert "8.72 GFLOPs" in run("info", "rs-featfusenet")[1]
    status, out, _ = run("check")
    assert (status, out.count(" ok")) == (0, 42)
    bench = json.loads(
        run("bench", "rs-featfusenet", "--imgsz", 64, "--batch", 2, "--seconds", 0, "--json")[1]
    )
    assert [r["training"] for r in bench["results"]] == [False, True]
    assert 0 < bench["results"][1]["fused_saved_mb"] < bench["results"][1]["eager_saved_mb"]


def test_check_fails_when_a_kernel_is_wrong(run, monkeypatch):
    from rsfast.ops.ema import _fused

    monkeypatch.setattr(sys.modules["rsfast.ops.ema"], "_fused", lambda *a: _fused(*a) * 1.001)
    status, out, _ = run("check", "--json")
    assert (status, json.loads(out)["passed"]) == (1, False)


@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "nowhere"),
        ("val", ".", "--weights", "none"),
        ("train",),
        ("train", "--resume"),
        ("data", "."),
        ("data", ".", "--to", "coco"),
        ("info", "yolo9"),
        ("bench", "--precision", "int4"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n"), err[:6]) == (1, "", 1, "Error:")


@pytest.mark.parametrize("arguments", [("val",), ("train", "--epochs", "x"), ("--wat",), ("wat",)])
def test_a_mistake_in_the_arguments_gets_one_line(run, arguments):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n"), err[:6]) == (2, "", 1, "Error:")


def test_python_dash_m_is_the_same_command():
    assert "predict" in subprocess.check_output(
        [sys.executable, "-m", "rsfast", "--help"], text=True
    )


def test_a_model_of_other_classes_is_refused(trained):
    detector = rsfast.load(trained.best)
    detector.names = tuple("abcdefghij")
    with pytest.raises(ValueError, match="none of the data's"):
        rsfast.evaluate(detector, trained.folder / "scenes")
