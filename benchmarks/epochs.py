"""Trains a model at each library's defaults, and writes its first epochs as JSON.

    python -m benchmarks.epochs rsfast|ultralytics|compiled|accelerated MODEL DATA DEVICE FOLDER

The last three are Ultralytics' trainer: as it comes, with torch.compile, and with rsfast's kernels.
Each runs in a process of its own, since both libraries change process-wide settings.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

import rsfast
from benchmarks import peer
from rsfast.evaluation import Validation

EPOCHS = 2


class Epoch(NamedTuple):
    seconds: float
    with_validation: float
    loss: float


def time_rsfast(name, data, device, folder):
    validations, validate = [], Validation.__call__

    def timed(validation):
        start = time.perf_counter()
        metrics = validate(validation)
        validations.append(time.perf_counter() - start)
        return metrics

    Validation.__call__ = timed
    history = rsfast.train(
        data, name, device=device, out=folder, until=lambda e: e.epoch == EPOCHS
    ).history
    pairs = zip(history, validations, strict=True)
    return [Epoch(e.seconds - v, e.seconds, e.box + e.cls + e.dfl) for e, v in pairs]


def time_ultralytics(name, data, device, folder, *, accelerated=False, compiled=False):
    threads, marks, losses = torch.get_num_threads(), [], []

    def mark(_):
        torch.set_num_threads(threads)  # it chooses its own number
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        marks.append(time.perf_counter())
        if len(marks) == 3 * EPOCHS:
            raise StopIteration

    model = peer.ultralytics().YOLO(f"{name}.yaml")
    if accelerated:
        rsfast.accelerate(model)
    for event in ("on_train_epoch_start", "on_train_epoch_end", "on_fit_epoch_end"):
        model.add_callback(event, mark)
    model.add_callback("on_train_epoch_end", lambda t: losses.append(float(sum(t.tloss.values()))))
    options = {"compile": compiled, "cache": device.type == "cuda" and "ram"}
    try:
        data = peer.write_dataset(data, folder / "data")
        model.train(data=data, device=str(device), project=folder, **options)
    except StopIteration:
        rows = zip(marks[::3], marks[1::3], marks[2::3], losses, strict=True)
        return [Epoch(end - start, validated - start, loss) for start, end, validated, loss in rows]


WAYS = {
    "rsfast": time_rsfast,
    "ultralytics": time_ultralytics,
    "compiled": partial(time_ultralytics, compiled=True),
    "accelerated": partial(time_ultralytics, accelerated=True),
}


@cache
def epochs_of(way, name, data, device):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.epochs", way, name, data, str(device), folder]
        subprocess.run(command, check=True)
        return [Epoch(*row) for row in json.loads(Path(folder, "epochs.json").read_text())]


if __name__ == "__main__":
    way, name, data, device, folder = sys.argv[1:]
    epochs = WAYS[way](name, Path(data), torch.device(device), Path(folder))
    Path(folder, "epochs.json").write_text(json.dumps(epochs))
