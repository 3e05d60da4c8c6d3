"""A training run: epochs, validation, progress and the run's folder."""

import csv
import math
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from statistics import fmean

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.data.pool import CPU_BUDGET
from rsfast.evaluation import Metrics, Validation
from rsfast.files import StrPath, new_folder
from rsfast.inference import Detector
from rsfast.models.weights import Weights, save_weights
from rsfast.ops.devices import DTYPES, describe, resolve_device, seeded, training_dtype
from rsfast.ops.tuning import keeping_freed_memory
from rsfast.training.start import initial_model
from rsfast.training.trainer import Trainer

BEST, LAST, HISTORY = "best.safetensors", "last.safetensors", "metrics.csv"


@dataclass(frozen=True)
class Epoch:
    """Mean training losses, and the averaged weights' validation."""

    epoch: int
    box: float
    cls: float
    dfl: float | None  # ssd and fessd have none
    map50: float
    map50_95: float
    seconds: float


@dataclass(frozen=True)
class TrainingResult:
    folder: Path
    best: Path  # the weights with the highest mAP50-95
    last: Path
    metrics: Metrics  # of the best weights
    history: list[Epoch]


def train(
    data: StrPath,
    model: str | None = None,
    epochs: int = 100,
    *,
    weights: StrPath | None = None,
    backbone: str | None = None,
    pretrained: bool = False,
    box_loss: str | None = None,
    gamma: float | None = None,
    focus: str | None = None,
    imgsz: int | None = None,
    batch: int = 16,
    device: str | int | torch.device | None = None,
    precision: str = "auto",
    seed: int = 0,
    cache: float | None = None,
    graphs: bool = True,
    out: StrPath | None = None,
    progress: bool = True,
    until: Callable[[Epoch], bool] | None = None,
) -> TrainingResult:
    """Train a detector on a folder of labelled images.

    `weights` to start from are rsfast's, or an Ultralytics checkpoint of YOLOv8n. `model` defaults
    to that of rsfast's weights, or else to "rs-featfusenet". `backbone` to `focus` are those of
    `create_model`. `imgsz` defaults to 640, or to 300 for ssd and fessd. `precision` "auto" is the
    narrowest that the hardware has. `cache` is the GB of decoded images to keep on the device.
    `graphs` replays each step on a GPU from a CUDA graph. `out` defaults to a new folder under
    runs/. Training ends early after an epoch for which `until` is true.
    """
    for name, value, least in (("epochs", epochs, 1), ("batch", batch, 1), ("seed", seed, 0)):
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}.")
    if cache is not None and not 0 <= cache < math.inf:
        raise ValueError(f"cache must be a number of GB, 0 or more, not {cache}.")
    where = resolve_device(device)
    dtype = training_dtype(where) if precision == "auto" else DTYPES.get(precision)
    if dtype is None:
        raise ValueError(f"precision must be auto, {', '.join(DTYPES)}, not {precision!r}.")
    console = Console(
        stderr=True, quiet=not progress, markup=False, highlight=False, soft_wrap=True
    )
    dataset = open_dataset(data)
    dataset.warn_of_problems()
    train_samples, val_samples = dataset.train_and_val()
    chosen = {"backbone": backbone, "box_loss": box_loss, "gamma": gamma, "focus": focus}
    with seeded(seed):
        network = initial_model(
            model, len(dataset.names), weights, pretrained, chosen, console.print
        )
    imgsz = network.place(where).training_size(imgsz)

    budget = None if cache is None else int(cache * 2**30)
    batches = TrainingBatches(train_samples, imgsz, batch, seed, where, dtype, budget)
    trainer = Trainer(network, epochs * len(batches), dtype, graphs=graphs)
    averaged = Weights(trainer.average, dataset.names, imgsz)
    spare = (CPU_BUDGET if budget is None else budget) - batches.pool.host_bytes
    validate = Validation(Detector(averaged), val_samples, dataset.names, spare)
    folder = _run_folder(out)
    console.print(
        f"Training {network.architecture.name} on {len(train_samples)} images and validating on "
        f"{len(val_samples)}, in {str(dtype).removeprefix('torch.')} on {describe(where)}. "
        f"Results go to {folder}."
    )
    history: list[Epoch] = []
    best: Metrics | None = None
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        torch.cuda.device(where) if where.type == "cuda" else keeping_freed_memory(),
        Progress(*columns, console=console, refresh_per_second=2, transient=True) as bar,
    ):
        task = bar.add_task("", total=trainer.steps)
        for number in range(1, epochs + 1):
            start, losses = time.perf_counter(), []
            for step in trainer.fit(batches.epoch(number)):
                losses.append(step)
                description = f"epoch {number}/{epochs}  loss {sum(step.values()):.3f}"
                bar.update(task, advance=1, description=description)
            save_weights(averaged, folder / LAST)
            metrics = validate()
            if best is None or metrics.map50_95 >= best.map50_95:
                best = metrics
                save_weights(averaged, folder / BEST)
            means = {term: fmean(step[term] for step in losses) for term in network.LOSS_NAMES}
            seconds = time.perf_counter() - start
            history.append(
                Epoch(
                    number,
                    means["box"],
                    means["cls"],
                    means.get("dfl"),
                    metrics.map50,
                    metrics.map50_95,
                    seconds,
                )
            )
            _record(history[-1], epochs, folder, console)
            if until is not None and until(history[-1]):
                break
    assert best is not None
    return TrainingResult(folder, folder / BEST, folder / LAST, best, history)


def _run_folder(out: StrPath | None) -> Path:
    if out is None:
        return new_folder(Path("runs", "train"))
    folder = Path(out)
    if any((folder / name).exists() for name in (BEST, LAST, HISTORY)):
        raise FileExistsError(f"{folder} already holds a run. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _record(epoch: Epoch, epochs: int, folder: Path, console: Console) -> None:
    with (folder / HISTORY).open("a", newline="") as file:
        header = [[field.name for field in fields(epoch)]] if epoch.epoch == 1 else []
        csv.writer(file).writerows([*header, [v and round(v, 5) for v in astuple(epoch)]])
    dfl = "" if epoch.dfl is None else f"dfl {epoch.dfl:.3f}  "
    console.print(
        f"epoch {epoch.epoch:>{len(str(epochs))}}/{epochs}  "
        f"box {epoch.box:.3f}  cls {epoch.cls:.3f}  {dfl}"
        f"mAP50 {epoch.map50:.3f}  mAP50-95 {epoch.map50_95:.3f}  {epoch.seconds:.0f} s"
    )
