"""However a run stops, it goes on to the weights that it would have reached."""

import csv
import errno
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import rsfast
from rsfast.models.weights import load_weights
from rsfast.training import folder
from rsfast.training.trainer import Trainer
from tests.models.helpers import random_targets
from tests.models.test_weights import filled
from tests.pipeline.helpers import QUICK

pytestmark = [pytest.mark.usefixtures("no_pictures"), pytest.mark.xdist_group("resuming")]

RUN = QUICK | {"epochs": 4, "model": "yolov8n-pfem", "box_loss": "wiou-v3"}


def outcome(path):
    rows = csv.DictReader((path / "metrics.csv").read_text().splitlines())
    files = [(path / name).read_bytes() for name in ("last.safetensors", "best.safetensors")]
    return files, [row | {"seconds": ""} for row in rows]


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    return rsfast.train(scenes, out=tmp_path_factory.mktemp("unbroken"), **RUN).folder


@pytest.fixture
def halfway(scenes, tmp_path):
    return rsfast.train(scenes, out=tmp_path / "run", until=lambda e: e.epoch == 1, **RUN).folder


def test_kill_9_and_then_ctrl_c(scenes, unbroken, tmp_path, run):
    options = [f"--{k.replace('_', '-')}={v}" for k, v in RUN.items() if k != "progress"]
    command = [sys.executable, "-m", "rsfast", "train", scenes, *options, "--out=run", "--resume"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    for stop in (signal.SIGKILL, signal.SIGINT):
        with subprocess.Popen(
            command,
            stderr=subprocess.PIPE,
            env=environment,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            next(line for line in process.stderr if line.startswith("epoch"))
            process.send_signal(stop)
            rest = process.stderr.read()
    assert (process.returncode, "Traceback" in rest) == (130, False)
    assert "rsfast train --resume --out run" in rest
    status, _, err = run("train", "--resume", "--out", "run")
    assert (status, "Resuming after epoch" in err) == (0, True)
    assert outcome(tmp_path / "run") == outcome(unbroken)


def test_a_disk_that_fills_up_at_every_kind_of_write(scenes, unbroken, tmp_path, monkeypatch):
    fsync = os.fsync
    for name in ("settings", "resume", "last", "best", "metrics"):

        def full(descriptor, name=name):
            if any(tmp_path.glob(f"run/.{name}.*")):
                os.ftruncate(descriptor, 10)
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        with monkeypatch.context() as patched:
            patched.setattr(os, "fsync", full)
            with pytest.raises(OSError, match=f"No space.*{name}"):
                rsfast.train(scenes, out=tmp_path / "run", resume=True, **RUN)
        for path in tmp_path.glob("run/[bl]*.safetensors"):
            assert load_weights(path).imgsz == 64
    rsfast.train(scenes, out=tmp_path / "run", resume=True, **RUN)
    assert outcome(tmp_path / "run") == outcome(unbroken)


def test_the_latest_run_is_the_default_and_a_finished_one_is_left_as_it_is(unbroken, run, tmp_path):
    for name in ("train2", "train10", "train"):
        shutil.copytree(unbroken, tmp_path / "runs" / name, copy_function=shutil.copyfile)
    os.utime(tmp_path / "runs/train10/settings.json", (2**32, 2**32))
    status, out, err = run("train", "--resume", "--device", "cpu", "--json")
    assert (status, json.loads(out)["folder"], "has finished" in err) == (0, "runs/train10", True)
    assert outcome(tmp_path / "runs/train10") == outcome(unbroken)


def test_a_run_is_locked_before_it_is_read(halfway, monkeypatch):
    """Otherwise one that ends meanwhile would be set back."""

    def read_run(path):
        with folder.holding(path):
            pytest.fail("it was free")

    monkeypatch.setattr(folder, "read_run", read_run)
    with pytest.raises(FileExistsError, match="still going"):
        rsfast.train(out=halfway, resume=True)


def test_what_resuming_refuses_and_what_it_allows(halfway, scenes, tmp_path):
    before, resume = outcome(halfway), {"out": halfway, "resume": True, "device": "cpu"}
    with pytest.raises(ValueError, match="has epochs 4, and cannot be resumed with 9"):
        rsfast.train(epochs=9, **resume)
    with pytest.raises(FileExistsError, match="--resume"):
        rsfast.train(scenes, out=halfway, **RUN)
    with folder.holding(halfway), pytest.raises(FileExistsError, match="still going"):
        rsfast.train(**resume)
    for name in ("moved", "other"):
        shutil.copytree(scenes, tmp_path / name)
    (tmp_path / "other/ground truth/0003.txt").write_text("(1,1),(9,9),1")
    with pytest.raises(ValueError, match="not the data that this run was trained on"):
        rsfast.train(tmp_path / "other", **resume)
    assert outcome(halfway) == before
    assert len(rsfast.train(tmp_path / "moved", until=lambda _: True, **resume).history) == 2

    os.truncate(halfway / "resume.safetensors", 10**6)
    with pytest.raises(ValueError, match=r"resume\.safetensors is damaged"):
        rsfast.train(**resume)
    (halfway / "resume.safetensors").unlink()
    with pytest.raises(ValueError, match="--weights"):
        rsfast.train(scenes, **resume)


def test_someone_elses_settings_file_is_not_replaced(scenes, tmp_path):
    (tmp_path / "settings.json").write_text("{}")
    with pytest.raises(FileExistsError):
        rsfast.train(scenes, out=tmp_path, resume=True, **RUN)
    assert (tmp_path / "settings.json").read_text() == "{}"


def test_the_loss_scale_is_restored():
    first, second = (Trainer(rsfast.create_model("yolov8n", 2), 9, torch.float16) for _ in "ab")
    batch = torch.rand(2, 3, 64, 64), random_targets(9, 2, 2, (64, 64), (8, 40))
    first.scaler.scale(torch.zeros(()))
    first.scaler.update(2.0**40)
    first.step(*batch)
    second.restore(first.snapshot(), 1)
    assert second.scaler.get_scale() == 2.0**39
    torch.testing.assert_close(second.snapshot(), first.snapshot(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("run*.json.gz")), ids=lambda p: p.name
)
def test_every_format_version_resumes(scenes, tmp_path, stored):
    """As with the weights' formats, the values come from `filled`."""
    record = json.loads(gzip.decompress(stored.read_bytes()))
    tensors = {name: stored_value(name, shape) for name, shape in record["shapes"].items()}
    safetensors.torch.save_file(tensors, tmp_path / "resume.safetensors", record["metadata"])
    shutil.copytree(scenes, tmp_path / "scenes")
    result = rsfast.train(tmp_path / "scenes", out=tmp_path, resume=True, device="cpu")
    assert [epoch.epoch for epoch in result.history] == [1, 2]
    assert result.history[0].box == record["first box loss"]


def stored_value(name, shape):
    if name.startswith("step/"):
        return torch.tensor(2.0)
    return filled(name, shape).abs() if name.startswith("exp_avg_sq/") else filled(name, shape)
