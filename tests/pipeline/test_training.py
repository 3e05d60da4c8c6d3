import copy
import json
import re

import pytest
import torch
from PIL import Image

import rsfast
from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.models.weights import load_weights
from rsfast.ops.devices import training_dtype
from rsfast.training import memory, session
from rsfast.training.trainer import Trainer
from tests.data.helpers import write_vedai
from tests.models.helpers import random_targets
from tests.ops.helpers import force_convolution_kernels
from tests.pipeline.helpers import QUICK

pytestmark = pytest.mark.usefixtures("no_pictures")


def loss_curves(data, imgsz, steps, batch, dtype=torch.float32, rejoin_every=None):
    """Fused in this dtype and the float32 reference, from one seed, on the same batches."""
    dataset, cpu = open_dataset(data), torch.device("cpu")
    model = rsfast.create_model("rs-featfusenet", len(dataset.names)).place(cpu)
    source = TrainingBatches(dataset.samples[: steps * batch], imgsz, batch, 0, cpu)
    batches = [b for epoch in range(-(-steps // len(source))) for b in source.epoch(epoch)][:steps]
    fused, reference = (Trainer(copy.deepcopy(model), 1000, d) for d in (dtype, torch.float32))
    curves = torch.empty(2, steps)
    for step, pair in enumerate(batches):
        if rejoin_every and step % rejoin_every == 0:
            fused.model.load_state_dict(reference.model.state_dict())
        for row, (backend, trainer) in enumerate([("fused", fused), ("reference", reference)]):
            with rsfast.use_backend(backend):
                curves[row, step] = trainer.step(*pair)[:3].sum()
    return curves


@pytest.mark.slow
def test_fused_bfloat16_follows_the_float32_references_loss_curve(nwpu, monkeypatch):
    """In stretches of five steps: over forty, even two float32 runs can part by a tenth."""
    force_convolution_kernels(monkeypatch)
    fused, reference = loss_curves(nwpu, 160, 60, 4, torch.bfloat16, rejoin_every=5)
    assert reference[-20:].mean() < 0.9 * reference[:20].mean()
    torch.testing.assert_close(
        fused.view(3, 20).mean(1), reference.view(3, 20).mean(1), rtol=0.03, atol=0
    )


@pytest.mark.parametrize("data", ["scenes", "nwpu"])
def test_fused_and_reference_training_give_matching_loss_curves(request, data):
    fused, reference = loss_curves(request.getfixturevalue(data), 160, 20, 4, rejoin_every=5)
    torch.testing.assert_close(fused[:5], reference[:5], rtol=1e-4, atol=0)
    # Later, a rounding error can move an anchor to another box, and Muon magnifies the difference.
    torch.testing.assert_close(
        fused.view(2, 10).mean(1), reference.view(2, 10).mean(1), rtol=0.02, atol=0
    )
    assert not torch.equal(fused, reference)


def test_one_seed_gives_the_same_weights_and_leaves_the_global_generator_alone(scenes, tmp_path):
    state = torch.get_rng_state()
    runs = [
        rsfast.train(scenes, out=tmp_path / str(i), seed=s, **QUICK)
        for i, s in enumerate((3, 3, 4))
    ]
    first, again, other = (run.last.read_bytes() for run in runs)
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("images", "processes", "batch"),
    [(3, 1, 4), (450, 1, 4), (900, 2, 10), (10**5, 1, 16), (450, 8, 8)],
)
def test_the_batch_grows_with_the_data(images, processes, batch):
    assert session._usual_batch(images, processes) == batch


def test_primed_boxes_give_a_small_object_a_target_from_the_first_step():
    images, targets = torch.rand(2, 3, 128, 128), torch.tensor([[0, 0, 60.0, 60, 72, 72]])
    model = rsfast.create_model("yolov8n", 2)
    starved = model(images, targets)["box"]
    model.prime()
    assert model(images, targets)["box"] > 100 * starved


def test_earlier_runs_and_the_data_are_left_alone(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = sorted(scenes.rglob("*"))
    folders = [rsfast.train(scenes, "yolov8n", **QUICK).folder.as_posix() for _ in range(2)]
    assert folders == ["runs/train", "runs/train2"]
    with pytest.raises(FileExistsError, match="already holds a run"):
        rsfast.train(scenes, out="runs/train", **QUICK)
    assert sorted(scenes.rglob("*")) == before


def test_starting_from_weights(scenes, tmp_path, capsys):
    start = rsfast.train(scenes, "yolov8n", out=tmp_path / "a", **QUICK).best
    same = rsfast.train(scenes, weights=start, out=tmp_path / "b", seed=1, **QUICK)
    assert load_weights(same.best).model.architecture.name == "yolov8n"
    stems = [load_weights(path).model.backbone.stem[0].conv.weight for path in (start, same.best)]
    torch.testing.assert_close(*stems, rtol=0, atol=0.01)
    rsfast.train(
        scenes, "yolov8n-esha", weights=start, out=tmp_path / "c", **QUICK | {"progress": True}
    )
    assert "attention.mhsa.qkv" in capsys.readouterr().err


def test_the_box_loss_is_trained_with_stored_and_inherited(scenes, tmp_path):
    def run(folder, **options):
        result = rsfast.train(scenes, out=tmp_path / folder, **QUICK | options)
        model = load_weights(result.last).model
        return result, model, (model.architecture.box_loss, model.architecture.gamma)

    usual, _, loss = run("usual")
    assert loss == ("focal-ciou", 0.5)
    wise, model, loss = run("wise", box_loss="wiou-v2", gamma=0.3)
    assert loss == ("wiou-v2", 0.3)
    assert 0.9 < model.box_loss.running_mean < 1
    assert wise.history[0].box != usual.history[0].box
    assert run("again", weights=wise.last)[2] == ("wiou-v2", 0.3)
    assert run("other loss", weights=wise.last, box_loss="giou")[2] == ("giou", 0)
    assert run("other model", weights=wise.last, model="yolov8n")[2] == ("ciou", 0)


def test_a_loss_that_is_not_finite_never_reaches_the_saved_weights(scenes, tmp_path, monkeypatch):
    epoch = TrainingBatches.epoch

    def spoiled(batches, number, _):
        return ((images / (2 - number), targets) for images, targets in epoch(batches, number))

    monkeypatch.setattr(TrainingBatches, "epoch", spoiled)
    with pytest.raises(FloatingPointError, match="step 3"):
        rsfast.train(scenes, out=tmp_path, **QUICK | {"epochs": 2})
    saved = load_weights(tmp_path / "last.safetensors").model.state_dict()
    assert all(t.isfinite().all() for t in saved.values())


def test_after_one_step_fresh_norms_have_the_batchs_statistics_and_trained_ones_have_moved():
    model = rsfast.create_model("yolov8n", 2)
    batch = torch.rand(2, 3, 64, 64), random_targets(9, 2, 2, (64, 64), (8, 40))
    fresh, trained = model.backbone.stem[0], model.backbone.stem[1].bn
    trained.running_var.fill_(2)
    expected = torch.var_mean(fresh.conv(batch[0]).detach(), (0, 2, 3))
    Trainer(model, 10, torch.float32).step(*batch)
    found = fresh.bn.running_var, fresh.bn.running_mean
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert (trained.running_var > 1.9).all()


def test_float16_skips_the_steps_that_overflow_and_unscales_the_rest():
    model = rsfast.create_model("yolov8n", 2)
    batch = torch.rand(2, 3, 64, 64), random_targets(9, 2, 2, (64, 64), (8, 40))
    exact = Trainer(copy.deepcopy(model), 10, torch.float32).step(*batch)
    trainer, start = Trainer(model, 10, torch.float16), model.head.classes[0][-1].bias.clone()
    trainer.scaler.scale(torch.zeros(()))
    trainer.scaler.update(2.0**40)
    assert len(list(trainer.fit([batch]))) == 1
    assert torch.equal(model.head.classes[0][-1].bias, start)
    trainer.scaler.update(2.0**4)
    torch.testing.assert_close(trainer.step(*batch), exact, rtol=0.1, atol=0)
    assert not torch.equal(model.head.classes[0][-1].bias, start)


@pytest.mark.parametrize(
    ("capability", "dtype"), [(6, torch.float32), (7, torch.float16), (8, torch.bfloat16)]
)
def test_the_precision_follows_the_hardware(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 5))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": capability == 8})
    assert training_dtype(torch.device("cuda")) is dtype
    assert training_dtype(torch.device("cpu")) is (dtype if capability == 8 else torch.float32)


def test_the_cache_changes_no_result_and_settings_are_put_back(scenes, tmp_path):
    runs = [
        rsfast.train(scenes, out=tmp_path / str(cache), cache=cache, **QUICK | {"epochs": 2})
        for cache in (0, None)
    ]
    assert runs[0].last.read_bytes() == runs[1].last.read_bytes()
    assert runs[0].metrics == runs[1].metrics
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"imgsz": 100}, "multiple of 32"),
        ({"cache": -1}, "cache"),
        ({"bands": "uv"}, "uv"),
        ({"format": "kitti"}, "kitti"),
        ({"split": "dev"}, "no split 'dev'"),
        ({"precision": "int8"}, "int8"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"device": "gpu"}, "not a device"),
        ({"model": "resnet"}, "resnet"),
        ({"model": "ssd", "backbone": "resnet18"}, "from 300"),
        ({"box_loss": "wiou-v3", "gamma": 1}, "no gamma"),
        ({"weights": "any", "pretrained": True}, "not from both"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(scenes, tmp_path, option, message):
    with pytest.raises(ValueError, match=message):
        rsfast.train(scenes, out=tmp_path / "run", **QUICK | option)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("bands", "depth"), [("ir", 1), ("rgb+ir", 4)])
def test_other_bands_from_training_to_prediction(run, tmp_path, bands, depth):
    write_vedai(tmp_path / "in")
    result = rsfast.train(tmp_path / "in", "yolov8n", bands=bands, out=tmp_path / "run", **QUICK)
    detector = rsfast.load(result.best)
    assert (len(detector.bands), detector.model.architecture.in_channels) == (depth, depth)
    assert rsfast.evaluate(detector, tmp_path / "in", "val").map50 == result.metrics.map50
    status, out, _ = run("predict", "in/Vehicules", "--weights", result.best, "--json")
    assert (status, len(json.loads(out))) == (0, 3)
    with pytest.raises(ValueError, match="infrared"):
        detector.predict(Image.new("RGB", (64, 64), "red"))


def test_running_out_of_memory_says_what_to_change(run, scenes, monkeypatch):
    arguments = ("train", scenes, "--device", "cpu", "--out", "run")
    monkeypatch.setattr(memory, "free_bytes", lambda: 16 << 30)
    status, _, err = run(*arguments, "--imgsz", 8192)
    assert (status, err.count("\n")) == (1, 1)
    assert re.search(r"needs over \d\d+\.\d GB, and 16.0 GB are free. Lower --batch", err)
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    for more in ((), (), ("--resume", "--batch", 4)):  # no epoch is finished, so nothing is lost
        status, _, err = run(*arguments, "--imgsz", 64, *more)
        assert status == 1
        assert err.splitlines()[-1].startswith(
            "Error: The machine ran out of memory. Lower --batch"
        )
