"""A training run: epochs, validation, progress and the run's folder."""

import csv
import time
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, fields, replace
from pathlib import Path
from statistics import fmean

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.evaluation.metrics import Metrics, evaluate_samples, require_boxes
from rsfast.files import StrPath, new_folder
from rsfast.inference import Detector
from rsfast.models import DetectionModel, create_model
from rsfast.models.weights import Weights, copy_fitting_tensors, load_weights, save_weights
from rsfast.ops.devices import DTYPES, describe, has_native_bfloat16, resolve_device, seeded
from rsfast.training.trainer import Trainer

BEST, LAST, HISTORY = "best.safetensors", "last.safetensors", "metrics.csv"
SIZES = range(64, 8193, 32)


@dataclass(frozen=True)
class Epoch:
    """Mean training losses, and the averaged weights' validation."""

    epoch: int
    box: float
    cls: float
    dfl: float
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
    imgsz: int = 640,
    batch: int = 16,
    device: str | int | torch.device | None = None,
    precision: str = "auto",
    seed: int = 0,
    out: StrPath | None = None,
    progress: bool = True,
    until: Callable[[Epoch], bool] | None = None,
) -> TrainingResult:
    """Train a detector on a folder of labelled images.

    `model` defaults to that of the starting `weights`, or else to "rs-featfusenet". `precision`
    "auto" is bfloat16 where the hardware has it, else float32. `out` defaults to a new folder under
    runs/. Training ends early after an epoch for which `until` is true.
    """
    for name, value, least in (("epochs", epochs, 1), ("batch", batch, 1), ("seed", seed, 0)):
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}.")
    if imgsz not in SIZES:
        raise ValueError(f"imgsz must be a multiple of 32 from 64 to {SIZES[-1]}, not {imgsz}.")
    where = resolve_device(device)
    if precision == "auto":
        precision = "bfloat16" if has_native_bfloat16(where) else "float32"
    if precision not in ("float32", "bfloat16"):
        raise ValueError(f"precision must be auto, float32 or bfloat16, not {precision!r}.")
    console = Console(
        stderr=True, quiet=not progress, markup=False, highlight=False, soft_wrap=True
    )
    dataset = open_dataset(data)
    dataset.warn_of_problems()
    train_samples, val_samples = dataset.train_and_val()
    require_boxes(val_samples)  # now, and not after the first epoch
    network = _initial_model(model, weights, len(dataset.names), seed, console).place(where)
    folder = _run_folder(out)

    batches = TrainingBatches(train_samples, imgsz, batch, seed, where)
    trainer = Trainer(network, epochs * len(batches), DTYPES[precision])
    averaged = Weights(trainer.average, dataset.names, imgsz)
    console.print(
        f"Training {network.architecture.name} on {len(train_samples)} images and validating on "
        f"{len(val_samples)}, in {precision} on {describe(where)}. Results go to {folder}."
    )
    history: list[Epoch] = []
    best: Metrics | None = None
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, refresh_per_second=2, transient=True) as bar:
        task = bar.add_task("", total=trainer.steps)
        for number in range(1, epochs + 1):
            start, losses = time.perf_counter(), []
            for images, targets in batches.epoch(number):
                losses.append(trainer.step(images, targets))
                description = f"epoch {number}/{epochs}  loss {sum(losses[-1].values()):.3f}"
                bar.update(task, advance=1, description=description)
            save_weights(averaged, folder / LAST)
            metrics = evaluate_samples(Detector(averaged), val_samples, dataset.names)
            if best is None or metrics.map50_95 >= best.map50_95:
                best = metrics
                save_weights(averaged, folder / BEST)
            box, cls, dfl = (fmean(step[term] for step in losses) for term in ("box", "cls", "dfl"))
            seconds = time.perf_counter() - start
            history.append(Epoch(number, box, cls, dfl, metrics.map50, metrics.map50_95, seconds))
            _record(history[-1], epochs, folder, console)
            if until is not None and until(history[-1]):
                break
    assert best is not None
    return TrainingResult(folder, folder / BEST, folder / LAST, best, history)


def _initial_model(
    name: str | None, weights: StrPath | None, classes: int, seed: int, console: Console
) -> DetectionModel:
    source = None if weights is None else load_weights(weights).model
    with seeded(seed):
        if source is None:
            return create_model(name or "rs-featfusenet", classes)
        start = source.architecture
        model = create_model(
            **asdict(replace(start, name=name or start.name, num_classes=classes, in_channels=3))
        )
    if fresh := copy_fitting_tensors(source, model):
        layers = dict.fromkeys(tensor.rpartition(".")[0] for tensor in fresh)
        console.print(f"{weights} has nothing that fits these layers: {', '.join(layers)}.")
    return model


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
        csv.writer(file).writerows([*header, [round(value, 5) for value in astuple(epoch)]])
    console.print(
        f"epoch {epoch.epoch:>{len(str(epochs))}}/{epochs}  "
        f"box {epoch.box:.3f}  cls {epoch.cls:.3f}  dfl {epoch.dfl:.3f}  "
        f"mAP50 {epoch.map50:.3f}  mAP50-95 {epoch.map50_95:.3f}  {epoch.seconds:.0f} s"
    )
