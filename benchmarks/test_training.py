"""Training beside Ultralytics, at 640 px."""

import itertools
import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

import rsfast
from benchmarks import peer
from benchmarks.epochs import epochs_of
from benchmarks.report import Result
from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.diagnostics.cases import CLASSES, detection_loss_case, model_case
from rsfast.diagnostics.speed import Contender, Setting, compare, race
from rsfast.ops.devices import DTYPES, training_dtype
from rsfast.ops.graphs import CudaCapture
from rsfast.ops.tuning import keeping_freed_memory
from rsfast.training.gradients import Gradients
from rsfast.training.graphs import ReplayedGradients


@pytest.fixture(autouse=True)
def _needs_the_peer():
    try:
        peer.ultralytics()
    except ImportError:
        pytest.skip("needs Ultralytics")


def test_epoch(record, device, nwpu):
    on_gpu = device.type == "cuda"
    ways = ("rsfast", "compiled" if on_gpu else "ultralytics")
    first, second = zip(*(epochs_of(way, "yolov8n", nwpu, device) for way in ways), strict=True)
    target = 1.6 if not on_gpu and training_dtype(device) is torch.float32 else 3
    way = "AMP, compiled, cached" if on_gpu else "defaults"
    record(
        # On a GPU, both spend the first epoch compiling.
        Result("First epoch", "s", *(e.seconds for e in first), way, None if on_gpu else target),
        Result("Second epoch", "s", *(e.seconds for e in second), way, target),
        Result("Second epoch and validation", "s", *(e.with_validation for e in second), way),
    )


def test_time_to_accuracy(record, device, nwpu, tmp_path):
    """Ultralytics' defaults reach 68.4 mAP50 and 37.1 mAP50-95 in 60 epochs. Two are timed."""
    first, second = (e.with_validation for e in epochs_of("ultralytics", "yolov8n", nwpu, device))
    options = ["--model=yolov8n", "--epochs=4", f"--device={device}", f"--out={tmp_path}", "--json"]
    start = time.perf_counter()
    out = subprocess.check_output([sys.executable, "-m", "rsfast", "train", nwpu, *options])
    seconds, last = time.perf_counter() - start, json.loads(out)["history"][-1]
    reached = f"{100 * last['map50']:.1f} and {100 * last['map50_95']:.1f}"
    work = f"To 68.4 and 37.1 mAP, where rsfast reaches {reached}"
    record(Result(work, "s", seconds, first + 59 * second, "defaults, from two epochs", 5))
    assert (last["map50"] >= 0.684, last["map50_95"] >= 0.371) == (True, True)


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_epoch_in_ultralytics_trainer(record, device, nwpu, name):
    """The second epoch: on a GPU, the first compiles kernels."""
    second = [epochs_of(way, name, nwpu, device)[1] for way in ("accelerated", "ultralytics")]
    work, target = f"In its trainer: a {name} epoch", 1.3 if device.type == "cuda" else 1.5
    record(
        Result(work, "s", *(e.seconds for e in second), "defaults", target),
        Result(f"{work} and validation", "s", *(e.with_validation for e in second), "defaults"),
        Result(f"{work}'s mean loss", "", *(e.loss for e in second), "defaults"),
    )
    assert second[0].loss == pytest.approx(second[1].loss, rel=0.02)


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_memory_in_ultralytics_trainer(record, device, name):
    """With the precision and memory format that the trainer uses on each side."""
    on_gpu, case = device.type == "cuda", model_case("yolov8n", 16, 640, with_targets=True)
    case = replace(case, module=partial(peer.Detector, name))
    setting = Setting(device, torch.float16 if on_gpu else torch.float32)
    ours = peer.Accelerated(case, setting, "channels-last")
    theirs = Contender(case, setting, "eager", "channels-last" if on_gpu else "NCHW")
    kept = (contender.saved_bytes() / 1e6 for contender in (ours, theirs))
    work = f"In its trainer: kept for a {name} step"
    record(Result(work, "MB", *kept, "eager", None if on_gpu else 1 / 0.75))


class Replayed(Contender):
    """The step as `rsfast train` takes it on a GPU."""

    def __init__(self, case, setting):
        super().__init__(case, setting, "fused", "channels-last")
        eager = Gradients(self.module, setting.dtype, torch.GradScaler(enabled=False))
        self.replay = ReplayedGradients(eager, CudaCapture())

    def step(self):
        self.replay(*self.inputs)
        torch.cuda.synchronize(self.setting.device)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_step(record, device, precision):
    case = model_case("rs-featfusenet", 8, 640, with_targets=True)
    setting = Setting(device, DTYPES[precision])
    found = compare(case, setting, compiled=True, seconds=60, peer=peer.step_case(case))
    target = {"float32": 1.4, "bfloat16": 1.6}[precision]
    if device.type == "cuda":
        target = None if precision == "float32" else 2
        found = replace(found, fused_ms=race({"channels-last": Replayed(case, setting)}, 5))
    kept = (found.fused_saved_mb, found.eager_saved_mb)
    record(
        Result.of(f"RS-FeatFuseNet step, {precision}", found, target),
        Result(f"Kept for backward, {precision}", "MB", *kept, "eager", 1 / 0.7),
    )


@pytest.mark.parametrize(("boxes", "target"), [(30, 5), (1000, 10)])
def test_loss(record, device, boxes, target):
    case = detection_loss_case(8, boxes, 640)
    found = compare(case, Setting(device), seconds=8, peer=peer.loss_case(case))
    record(Result.of(f"Loss, {boxes:,} boxes an image", found, target))


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "from files"])
def test_augmentation(record, device, nwpu, tmp_path, cached):
    """To a float32 batch on the device. Both get one thread, which is all their pipeline uses."""
    ultralytics, threads = peer.ultralytics(), torch.get_num_threads()
    data = ultralytics.data.utils.check_det_dataset(str(peer.write_dataset(nwpu, tmp_path)))
    settings = ultralytics.cfg.get_cfg(overrides={"cache": "ram" if cached else False})
    dataset = ultralytics.data.build_yolo_dataset(settings, data["train"], 16, data)
    loader = torch.utils.data.DataLoader(dataset, 16, shuffle=True, collate_fn=dataset.collate_fn)
    samples = open_dataset(nwpu).split("train")
    batches = TrainingBatches(samples, 640, 16, 0, device)
    numbers = itertools.count()

    def milliseconds_an_image(epoch):
        start = time.perf_counter()
        for images in epoch:
            last = images
        last[0, 0, 0, 0].item()  # which waits for a GPU
        return 1e3 * (time.perf_counter() - start) / len(samples)

    def turn():
        if not cached:
            batches.pool.cached.clear()
        ours = (images for images, _ in batches.epoch(next(numbers)))
        theirs = (batch["img"].to(device).float() / 255 for batch in loader)
        return milliseconds_an_image(ours), milliseconds_an_image(theirs)

    torch.set_num_threads(1)
    try:
        with keeping_freed_memory():
            turns = [turn() for _ in range(4)][1:]
    finally:
        torch.set_num_threads(threads)
    work = "Augmenting a cached image" if cached else "Decoding and augmenting an image"
    medians = map(statistics.median, zip(*turns, strict=True))
    record(Result(work, "ms", *medians, "defaults", 3 if cached else None))


def test_launches(record):
    """Forward, loss and backward in bfloat16. The count does not depend on the images' size."""
    launches = pytest.importorskip("benchmarks.launches", reason="needs Triton")
    case = model_case("rs-featfusenet", 2, 128, with_targets=True)
    meta, scaler = torch.device("meta"), torch.GradScaler(enabled=False)
    step = Gradients(rsfast.create_model(case.name, CLASSES).place(meta), torch.bfloat16, scaler)
    images, targets = (t.to(meta) for t in case.inputs())
    images = images.to(torch.bfloat16, memory_format=torch.channels_last)
    with rsfast.use_backend("fused"), launches.Launches() as ours:
        step(images, targets)

    setting = Setting(torch.device("cpu"), torch.bfloat16)  # their loss reads values on the host
    contender = Contender(peer.step_case(case), setting, "eager", "channels-last")
    contender.step()
    with launches.Launches() as theirs:
        contender.step()
    counts = (ours.counts.total(), theirs.counts.total())
    record(Result("GPU launches of a step, counted", "", *counts, "eager", 2))
