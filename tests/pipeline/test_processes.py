"""Training in two real processes."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn

import rsfast
from tests.models.helpers import random_targets

pytestmark = pytest.mark.xdist_group("processes")

DEVICES = ["cpu", *(["cuda:0"] if torch.cuda.is_available() else [])]


@pytest.fixture(scope="module", params=DEVICES)
def pair(request, scenes, tmp_path_factory):
    """Started as on two machines, where no launcher would end the one that is left."""
    folder = tmp_path_factory.mktemp("pair")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "LOCAL_RANK": 0}
    command = [sys.executable, "-m", "tests.pipeline.two_processes", scenes, folder, request.param]
    processes = []
    for rank in (0, 1):
        own = {k: str(v) for k, v in (shared | {"RANK": rank, "OMP_NUM_THREADS": 1}).items()}
        processes.append(subprocess.Popen(command, env=os.environ | own, stderr=subprocess.PIPE))
    try:
        errors = [process.communicate(timeout=300)[1].decode() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert (folder / "1.pt").exists(), errors
    seen = [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in (0, 1)]
    return folder, seen, errors, request.param


def test_the_ranks_stay_identical_on_different_images(pair):
    first, second = pair[1]
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    assert [e.box for e in first["history"]] == [e.box for e in second["history"]]
    assert [len(images) for seen in pair[1] for images in seen["images"]] == [3] * 8
    assert not torch.equal(first["images"][0], second["images"][0])


def test_the_gradients_are_those_of_torchs_ddp(pair):
    for seen in pair[1]:
        ours, theirs = seen["gradients"]
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_validation_is_shared_out_and_equals_one_processs(pair):
    shares = [seen["own images"] for seen in pair[1]]
    assert shares == ([[0, 2], [1, 3]] if pair[3] == "cpu" else [[0, 1, 2, 3], []])
    for seen in pair[1]:
        together, alone = seen["metrics"]
        assert together == alone
        assert len(alone.confusions) > 0


def test_both_resume(pair):
    folder, seen, _, device = pair
    whole, parts = (
        (folder / name / "last.safetensors").read_bytes() for name in ("whole", "parts")
    )
    assert [epoch.epoch for epoch in seen[1]["history"]] == [1, 2]
    assert whole == parts or device != "cpu"


def test_a_rank_that_dies_stops_the_other(pair):
    assert "ConnectionError: Another process of this run has stopped" in pair[2][0]
    assert (pair[0] / "broken/resume.safetensors").exists()


@pytest.mark.parametrize("device", [name.partition(":")[0] for name in DEVICES])
def test_the_command_under_torchrun_has_one_writer(scenes, tmp_path, device):
    count = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={count}", "-m", "rsfast"]
    options = ["--model=yolov8n", "--epochs=1", "--imgsz=64", f"--device={device}", "--json"]
    done = subprocess.run(
        [*torchrun, "train", scenes, *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr.count("epoch 1/1")) == (0, 1), done.stderr
    assert json.loads(done.stdout)["folder"] == "runs/train"
    assert os.listdir(tmp_path / "runs") == ["train"]
    assert (
        json.loads((tmp_path / "runs/train/settings.json").read_text())["ran_on"]["processes"]
        == count
    )


@pytest.mark.parametrize(
    "options", [{"name": "rs-featfusenet"}, {"name": "fessd", "backbone": "resnet18"}]
)
def test_a_model_converted_to_sync_batch_norm_calls_those_modules(monkeypatch, options):
    model = rsfast.create_model(num_classes=2, **options)
    side, calls, forward = max(64, model.LEAST_SIDE), Counter(), nn.SyncBatchNorm.forward
    batch = torch.rand(2, 3, side, side), random_targets(9, 2, 2, (64, 64), (8, 40))
    expected = model(*batch)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    monkeypatch.setattr(
        nn.SyncBatchNorm, "forward", lambda m, x: (calls.update([m]), forward(m, x))[1]
    )
    torch.testing.assert_close(model(*batch), expected, rtol=1e-3, atol=0)
    assert calls == Counter(m for m in model.modules() if isinstance(m, nn.SyncBatchNorm))
    assert len(calls) > 15
