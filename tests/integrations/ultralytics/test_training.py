"""Through Ultralytics' own trainer."""

import csv
import subprocess
import sys

import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import relative_error
from tests.integrations.ultralytics import two_processes


class Stop(Exception):
    pass


def curve(yolo, **settings):
    """Each step's three terms."""
    terms = []
    yolo.add_callback("on_train_batch_end", lambda t: terms.append([*t.loss_items.values()]))
    yolo.train(**settings)
    return torch.tensor(terms)


def validation_losses(yolo):
    rows = csv.DictReader(yolo.trainer.csv.read_text().splitlines())
    return torch.tensor([[float(v) for k, v in row.items() if "val/" in k] for row in rows])


@pytest.mark.parametrize(
    "name", ["yolov8n", "yolo11n", pytest.param("yolov5n", marks=pytest.mark.slow)]
)
def test_loss_curves_match(ultralytics, fused_yolo, settings, launches, always_kernels, name):
    settings |= {"epochs": 3, "imgsz": 128, "close_mosaic": 1, "nbs": 8, "optimizer": "SGD"}
    settings |= {"lr0": 0.001, "warmup_bias_lr": 0.001}
    stock, fast = ultralytics.YOLO(f"{name}.yaml"), fused_yolo(f"{name}.yaml")
    launches.clear()
    expected = curve(stock, **settings)
    assert launches == []
    with rsfast.use_backend("fused"):
        found = curve(fast, **settings)
    assert expected.shape == (6, 3)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)
    torch.testing.assert_close(*map(validation_losses, (fast, stock)), rtol=2e-3, atol=0)
    assert launches.count("norm_act_backward") > 6 * 56
    weights = (
        torch.cat([t.flatten() for t in y.model.state_dict().values()]) for y in (fast, stock)
    )
    assert relative_error(*weights) < 1e-3


def test_a_stock_object_survives_train_and_its_files_need_no_rsfast(
    ultralytics, settings, launches
):
    yolo, seen = ultralytics.YOLO("yolov8n.yaml"), {}
    assert rsfast.accelerate(yolo).notes == []
    for event in ("on_train_batch_end", "on_val_batch_end"):
        yolo.add_callback(
            event, lambda _, e=event: (seen.setdefault(e, launches[:]), launches.clear())
        )
    with rsfast.use_backend("fused"):
        yolo.train(**settings, save_period=1)
    for names in seen.values():  # the averaged copy too
        assert {"norm_act_into", "detection_loss"} <= set(names)
    assert len(seen) == 2

    rsfast.accelerate(yolo)
    yolo.save(yolo.trainer.wdir / "saved.pt")
    files = sorted(map(str, yolo.trainer.wdir.iterdir()))
    script = (
        "import sys; sys.modules['rsfast'] = None; import torch, ultralytics\n"
        "for file in sys.argv[1:]: ultralytics.YOLO(file).predict(torch.rand(1, 3, 64, 64))"
    )
    assert len(files) == 4
    subprocess.run([sys.executable, "-c", script, *files], check=True)


def test_resume_keeps_the_kernels_and_the_box_loss(fused_yolo, settings, launches):
    def stop(_):
        raise Stop

    yolo = fused_yolo("yolov8n.yaml")
    yolo.add_callback("on_model_save", stop)
    with pytest.raises(Stop):
        yolo.train(**settings | {"epochs": 2}, box_loss="focal-ciou", gamma=0.7)
    resumed = fused_yolo(yolo.trainer.last)
    with rsfast.use_backend("fused"):
        assert len(curve(resumed, resume=True)) == 2
    assert launches.count("norm_act_backward") > 2 * 56
    assert len(validation_losses(resumed)) == 2
    assert "gamma 0.7" in rsfast.accelerate(resumed.trainer.model).fused["criterion"]


def test_rs_featfusenet_trains_validates_folds_and_exports(ultralytics, fused_yolo, settings):
    onnxruntime, yolo = pytest.importorskip("onnxruntime"), fused_yolo("rs-featfusenet.yaml")
    focal = curve(yolo, **settings)
    plain = curve(fused_yolo("rs-featfusenet.yaml"), **settings, box_loss="ciou")
    assert focal[0, 0] < plain[0, 0]
    torch.testing.assert_close(focal[0, 1:], plain[0, 1:])

    yolo = fused_yolo(yolo.trainer.best)
    assert yolo.val(data=settings["data"], imgsz=64, project=settings["project"], plots=False).names
    x = torch.rand(2, 3, 96, 64)
    expected = yolo.model.eval()(x)[0]
    session = onnxruntime.InferenceSession(yolo.export(format="onnx", dynamic=True, simplify=False))
    yolo.fuse()
    for found in (torch.tensor(session.run(None, {"images": x.numpy()})[0]), yolo.model(x)[0]):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_users_trainer_and_another_head(ultralytics, fused_yolo, settings, launches):
    class Trainer(ultralytics.models.yolo.detect.DetectionTrainer):
        def preprocess_batch(self, batch):
            launches.append("mine")
            return super().preprocess_batch(batch)

    yolo = fused_yolo("yolo26n.yaml")
    with rsfast.use_backend("fused"):
        yolo.train(trainer=Trainer, **settings, freeze=2)
    assert {"mine", "norm_act_backward"} <= set(launches)
    assert "detection_loss" not in launches


def test_a_box_loss_that_cannot_run_is_an_error(ultralytics, fused_yolo, settings):
    with pytest.raises(ValueError, match="focal-ciou, not 'wiou'"):
        fused_yolo("yolov8n.yaml").train(**settings, box_loss="wiou")
    with pytest.raises(ValueError, match="gamma and focus need box_loss"):
        fused_yolo("yolov8n.yaml").train(**settings, gamma=0.5)
    with pytest.raises(ValueError, match="gamma and focus need box_loss"):
        fused_yolo("yolov8n.yaml").train(**settings, box_loss="giou", gamma=0.5)

    class Trainer(ultralytics.models.yolo.detect.DetectionTrainer):
        def set_class_weights(self):
            self.model.criterion = ultralytics.utils.loss.v8DetectionLoss(self.model)

    with pytest.raises(RuntimeError, match="does not use the loss that rsfast gave"):
        fused_yolo("rs-featfusenet.yaml").train(trainer=Trainer, **settings)


def test_two_processes_stay_fused_and_identical(fused_yolo, settings, tmp_path, monkeypatch):
    """Ultralytics writes and launches its own script for them."""
    monkeypatch.setenv("RSFAST_BACKEND", "fused")
    fused_yolo("rs-featfusenet.yaml").train(trainer=two_processes.on_cpus(), **settings, gamma=0.7)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert torch.equal(first["weights"], second["weights"])
    assert first["loss"] != second["loss"]
    for record in (first, second):
        assert {"rsfast_norm_actBackward", "rsfast_detection_lossBackward"} <= set(record["nodes"])
        assert record["gamma"] == 0.7
