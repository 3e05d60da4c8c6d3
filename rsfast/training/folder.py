"""A run's folder. One process writes it, and never over an earlier run."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rsfast.evaluation import report
from rsfast.files import new_folder, numbered, write_atomically
from rsfast.models.stored import write_stored
from rsfast.models.weights import KEY
from rsfast.training.checkpoint import Checkpoint, read_checkpoint
from rsfast.training.history import best_of, write_table
from rsfast.training.settings import Settings
from rsfast.training.trainer import AVERAGE, part_of

USUAL = Path("runs", "train")
BEST, LAST, CHECKPOINT = "best.safetensors", "last.safetensors", "resume.safetensors"
SETTINGS, HISTORY, CURVES = "settings.json", "metrics.csv", "curves.png"
RESULTS = (BEST, LAST, CHECKPOINT, HISTORY, CURVES, *report.FILES)


def latest_run() -> Path | None:
    runs = [folder for folder in numbered(USUAL) if (folder / SETTINGS).exists()]
    return max(runs, key=lambda folder: (folder / SETTINGS).stat().st_mtime_ns, default=None)


def read_run(folder: Path) -> Checkpoint | Settings | None:
    """Before its first epoch, a run has only settings."""
    if (folder / CHECKPOINT).exists():
        return read_checkpoint(folder / CHECKPOINT)
    if (folder / LAST).exists():
        raise ValueError(
            f"{folder} has no {CHECKPOINT}. Start a new run with --weights {folder / LAST}."
        )
    return _own_settings(folder)


def check_unused(folder: Path) -> None:
    """A run that ended before its first epoch has nothing to lose."""
    foreign = (folder / SETTINGS).exists() and _own_settings(folder) is None
    if foreign or any((folder / name).exists() for name in RESULTS):
        resumable = ", or go on with it by --resume" if (folder / CHECKPOINT).exists() else ""
        raise FileExistsError(f"{folder} already holds a run. Choose another folder{resumable}.")


@contextmanager
def holding(folder: Path | None) -> Iterator[Path]:
    """Make the folder, and lock it until the block or the process ends."""
    folder = folder or new_folder(USUAL)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"{folder} is in use by a run that is still going.") from None
        except OSError:  # a network file system may have no locks
            pass
        yield folder
    finally:
        os.close(descriptor)


def write_settings(folder: Path, settings: Settings, circumstances: dict[str, Any]) -> None:
    text = json.dumps(asdict(settings) | {"ran_on": circumstances}, indent=2)
    write_atomically(folder / SETTINGS, f"{text}\n".encode())


def write_epoch(folder: Path, checkpoint: Checkpoint) -> None:
    checkpoint.write(folder / CHECKPOINT)
    write_results(folder, checkpoint)


def write_results(folder: Path, checkpoint: Checkpoint) -> None:
    """These follow from the checkpoint, so a resumed run mends them by writing them again."""
    history, tensors = checkpoint.history, part_of(checkpoint.tensors, AVERAGE)
    write_stored(folder / LAST, KEY, checkpoint.weights, tensors)
    if best_of(history) is history[-1]:
        write_atomically(folder / BEST, (folder / LAST).read_bytes())
    write_table(history, folder / HISTORY)


def _own_settings(folder: Path) -> Settings | None:
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads((folder / SETTINGS).read_bytes())
        del stored["ran_on"]
        return Settings(**stored)
    return None
