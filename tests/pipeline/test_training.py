import copy

import pytest
import torch

import rsfast
from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.models.weights import load_weights
from rsfast.training.trainer import Trainer

QUICK = {"epochs": 1, "imgsz": 64, "batch": 8, "device": "cpu", "progress": False}


def loss_curves(data, imgsz, steps, batch):
    """Fused and reference, from one seed, on the same batches."""
    dataset, cpu = open_dataset(data), torch.device("cpu")
    model = rsfast.create_model("rs-featfusenet", len(dataset.names)).place(cpu)
    source = TrainingBatches(dataset.samples[: steps * batch], imgsz, batch, 0, cpu)
    batches = [b for epoch in range(-(-steps // len(source))) for b in source.epoch(epoch)][:steps]
    curves = []
    for backend in ("fused", "reference"):
        trainer = Trainer(copy.deepcopy(model), 1000, torch.float32)
        with rsfast.use_backend(backend):
            curves.append(torch.tensor([sum(trainer.step(*b).values()) for b in batches]))
    return curves


@pytest.mark.parametrize("data", ["scenes", "nwpu"])
def test_fused_and_reference_training_give_matching_loss_curves(request, data):
    fused, reference = loss_curves(request.getfixturevalue(data), 160, steps=20, batch=4)
    torch.testing.assert_close(fused[:5], reference[:5], rtol=1e-4, atol=0)
    # Later, a rounding error can move an anchor to another box, and single steps part ways.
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


def test_a_loss_that_is_not_finite_never_reaches_the_weights():
    trainer = Trainer(rsfast.create_model("yolov8n", 2), 10, torch.float32)
    with pytest.raises(FloatingPointError, match="step 1"):
        trainer.step(torch.full((2, 3, 64, 64), float("nan")), torch.zeros(0, 6))
    assert all(t.isfinite().all() for t in trainer.average.state_dict().values())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"imgsz": 100}, "multiple of 32"),
        ({"precision": "int8"}, "int8"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"device": "gpu"}, "not a device"),
        ({"model": "resnet"}, "resnet"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(scenes, tmp_path, option, message):
    with pytest.raises(ValueError, match=message):
        rsfast.train(scenes, out=tmp_path / "run", **QUICK | option)
    assert not (tmp_path / "run").exists()
