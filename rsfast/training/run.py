"""A training run from its start or its checkpoint to its end: epochs, saves and progress."""

import math
import shlex
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from rsfast.data.workers import thread_pool
from rsfast.evaluation import Metrics
from rsfast.evaluation.report import write_report
from rsfast.files import StrPath
from rsfast.framing import Scale
from rsfast.inference import load
from rsfast.ops.devices import describe, resolve_device
from rsfast.ops.tuning import keeping_freed_memory
from rsfast.processes import Processes, joining, own_device
from rsfast.training import folder as files
from rsfast.training.checkpoint import Checkpoint
from rsfast.training.history import Epoch, plot_curves
from rsfast.training.memory import advising
from rsfast.training.session import Session
from rsfast.training.settings import Settings, given_settings, resumed

SECONDS_A_REPORT = 600  # the pictures are drawn this often, and at the end
MEMORY_ADVICE = "Lower --batch or --imgsz, or keep fewer images with --cache."


@dataclass(frozen=True)
class TrainingResult:
    folder: Path
    best: Path  # the weights with the highest mAP50-95
    last: Path
    metrics: Metrics  # of the best weights
    history: list[Epoch]
    leads: bool  # under torchrun, true in the one process that wrote the folder


def train(
    data: StrPath | None = None,
    model: str | None = None,
    epochs: int | None = None,
    *,
    format: str | None = None,
    bands: str | Sequence[int | str] | None = None,
    value_range: str | Sequence[float] | None = None,
    scale: Scale = None,
    split: str | None = None,
    val_split: str | None = None,
    weights: StrPath | None = None,
    backbone: str | None = None,
    pretrained: bool | None = None,
    box_loss: str | None = None,
    gamma: float | None = None,
    focus: str | None = None,
    esha_residual: bool | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    precision: str | None = None,
    seed: int | None = None,
    sync_bn: bool | None = None,
    device: str | int | torch.device | None = None,
    cache: float | None = None,
    graphs: bool = True,
    out: StrPath | None = None,
    resume: bool = False,
    progress: bool = True,
    until: Callable[[Epoch], bool] | None = None,
) -> TrainingResult:
    """Train a detector on a folder of labelled images, by default for 100 epochs.

    `format`, `bands` and the two splits choose what is read. Deep values are scaled by
    `value_range`, or by what the images show. Scenes are cropped at random, at their own resolution
    or `scale` times that; "fit" resizes every image whole. `weights` to start from are rsfast's,
    or an Ultralytics checkpoint of YOLOv8n. `model` defaults to that of rsfast's weights, or else
    to "rs-featfusenet". `backbone` to `esha_residual` are those of `create_model`. `imgsz` defaults
    to 640, or to 300 for ssd and fessd. `batch` defaults to a hundredth of the images, from 4 to
    16. `precision` defaults to the narrowest that the hardware has.
    `cache` is the GB of decoded images to keep on the device. `graphs` replays each step on a GPU
    from a CUDA graph. `out` defaults to a new folder under runs/. `resume` goes on with the run in
    `out`, or with the latest, under its own settings. Training ends early after an epoch for which
    `until` is true. Under torchrun, every process must call this, and they share each batch.
    """
    chosen = locals()
    given = given_settings(**{field.name: chosen[field.name] for field in fields(Settings)})
    if cache is not None and not 0 <= cache < math.inf:
        raise ValueError(f"cache must be a number of GB, 0 or more, not {cache}.")
    budget = None if cache is None else int(cache * 2**30)
    where = resolve_device(own_device(resolve_device(device)))
    with ExitStack() as stack:
        on_gpu = where.type == "cuda"
        stack.enter_context(torch.cuda.device(where) if on_gpu else keeping_freed_memory())
        stack.enter_context(advising(where, MEMORY_ADVICE))
        processes = stack.enter_context(joining(where))
        quiet = not (progress and processes.leads)
        console = Console(
            stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        plan: Any = None
        if processes.leads:
            folder = Path(out) if out is not None else files.latest_run() if resume else None
            # Locked before it is read, lest a run that is still going add to it meanwhile.
            if held := resume and folder is not None and folder.is_dir():
                stack.enter_context(files.holding(folder))
            plan = folder, *_plan(given, folder, resume)
        folder, settings, earlier = processes.follow(plan)
        session = Session(settings, earlier, where, processes, budget, graphs, console.print)
        circumstances = _circumstances(session, where, processes)
        if processes.leads:
            if folder is not None and not earlier:
                session.dataset.refuse_writing(folder)
            if folder is None or not held:
                folder = stack.enter_context(files.holding(folder))
            session.dataset.set_apart(folder)
            if earlier:
                files.write_results(folder, earlier)
            else:
                files.check_unused(folder)  # again, now that it is locked
            files.write_settings(folder, session.settings, circumstances)
        folder = processes.follow(folder)
        console.print(_opening(session, circumstances, folder, resume))
        try:
            _run_epochs(session, folder if processes.leads else None, processes, console, until)
        except (KeyboardInterrupt, OSError):
            command = f"rsfast train --resume --out {shlex.quote(str(folder))}"
            console.print(f"Stopped. To go on from the last whole epoch: {command}")
            raise
        processes.gather(None)  # so that the files exist for every caller
    return TrainingResult(
        folder,
        folder / files.BEST,
        folder / files.LAST,
        session.metrics,
        session.history,
        processes.leads,
    )


def _plan(
    given: dict[str, Any], folder: Path | None, resume: bool
) -> tuple[Settings, Checkpoint | None]:
    """The settings, and the checkpoint to go on from."""
    stored = files.read_run(folder) if resume and folder is not None else None
    if isinstance(stored, Checkpoint):
        return resumed(stored.settings, given, folder), stored
    if stored is not None:  # it finished no epoch, perhaps for lack of memory
        return resumed(stored, given, folder, free=("batch", "imgsz")), None
    if resume and (folder is None or "data" not in given):
        raise FileNotFoundError(f"There is no run to resume in {folder or files.USUAL.parent}.")
    if "data" not in given:
        raise ValueError("Name the data to train on, or resume a run.")
    if folder is not None:
        files.check_unused(folder)
    return Settings(**given), None


def _run_epochs(
    session: Session,
    folder: Path | None,
    processes: Processes,
    console: Console,
    until: Callable[[Epoch], bool] | None,
) -> None:
    """Only the process that is given the folder writes."""
    epochs, trainer, reported = session.settings.epochs, session.trainer, time.monotonic()
    bar = Progress(
        *(*Progress.get_default_columns(), MofNCompleteColumn()),
        console=console,
        refresh_per_second=2,
        transient=True,
    )
    task = bar.add_task("", total=trainer.steps, completed=trainer.taken)

    def on_step(loss: float) -> None:
        description = f"epoch {len(session.history) + 1}/{epochs}  loss {loss:.3f}"
        bar.update(task, advance=1, description=description)

    with bar, thread_pool(1) as writer:
        saving: Future[None] = writer.submit(lambda: None)
        while len(session.history) < epochs:
            epoch = session.run_epoch(on_step)
            if folder is not None:
                saving.result()
                saving = writer.submit(files.write_epoch, folder, session.checkpoint())
                is_due = time.monotonic() - reported > SECONDS_A_REPORT
                if is_due or trainer.device.type == "cpu":  # a GPU goes on meanwhile
                    saving.result()
                if is_due:
                    _draw(session, folder)
                    reported = time.monotonic()
            console.print(epoch.line(epochs))
            if any(processes.gather(until is not None and until(epoch))):
                break
        saving.result()
    if folder is not None:
        _draw(session, folder)


def _draw(session: Session, folder: Path) -> None:
    plot_curves(session.history, folder / files.CURVES)
    best = load(folder / files.BEST, session.trainer.device)
    write_report(session.metrics, best, session.val, session.dataset.names, folder)


def _circumstances(session: Session, device: torch.device, processes: Processes) -> dict[str, Any]:
    """What else a result depends on, down to its last bits."""
    return {
        "device": describe(device),
        "processes": processes.count,
        "precision": str(session.dtype).removeprefix("torch."),
        "torch": torch.__version__,
        "images": {"train": len(session.train), "val": len(session.val)},
        "classes": session.dataset.names,
    }


def _opening(session: Session, circumstances: dict[str, Any], folder: Path, resume: bool) -> str:
    done, epochs, count = len(session.history), session.settings.epochs, circumstances["processes"]
    if done == epochs:
        return f"The run in {folder} has finished its {epochs} epochs."
    start = f"Resuming after epoch {done}. " if done else "There is no finished epoch to resume. "
    return (
        f"{start if resume else ''}"
        f"Training {session.settings.model} on {_counted(session)} and validating on "
        f"{len(session.val)}, in {circumstances['precision']} on {circumstances['device']}"
        f"{f', in each of {count} processes' if count > 1 else ''}. Results go to {folder}."
    )


def _counted(session: Session) -> str:
    pool = session.batches.pool
    crops = f" ({pool.scenes.count:,} crops an epoch from {len(pool.scenes.cells)} of them)"
    return f"{len(session.train)} images{crops if pool.scenes.count else ''}"
