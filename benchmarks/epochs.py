"""Trains yolov8n at each library's defaults, and writes the first epochs' seconds as JSON.

    python -m benchmarks.epochs rsfast|ultralytics DATA DEVICE FOLDER

Each runs in a process of its own, since both change process-wide settings.
"""

import json
import sys
import time
from pathlib import Path

import torch

import rsfast
from benchmarks import peer
from rsfast.evaluation import Validation

EPOCHS = 2


def time_rsfast(data, device, folder):
    validations, validate = [], Validation.__call__

    def timed(validation):
        start = time.perf_counter()
        metrics = validate(validation)
        validations.append(time.perf_counter() - start)
        return metrics

    Validation.__call__ = timed
    history = rsfast.train(
        data, "yolov8n", device=device, out=folder, until=lambda e: e.epoch == EPOCHS
    ).history
    return [(e.seconds - v, e.seconds) for e, v in zip(history, validations, strict=True)]


def time_ultralytics(data, device, folder):
    threads, marks = torch.get_num_threads(), []

    def mark(_):
        torch.set_num_threads(threads)  # it would leave one core idle
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        marks.append(time.perf_counter())
        if len(marks) == 3 * EPOCHS:
            raise StopIteration

    model = peer.ultralytics().YOLO("yolov8n.yaml")
    for event in ("on_train_epoch_start", "on_train_epoch_end", "on_fit_epoch_end"):
        model.add_callback(event, mark)
    at_its_best = {"compile": True, "cache": "ram"} if device.type == "cuda" else {}
    try:
        data = peer.write_dataset(data, folder / "data")
        model.train(data=data, device=str(device), project=folder, **at_its_best)
    except StopIteration:
        return [(marks[i + 1] - marks[i], marks[i + 2] - marks[i]) for i in range(0, 3 * EPOCHS, 3)]


if __name__ == "__main__":
    library, data, device, folder = sys.argv[1:]
    seconds = globals()[f"time_{library}"](Path(data), torch.device(device), Path(folder))
    Path(folder, "seconds.json").write_text(json.dumps(seconds))
