"""A run's epochs, as a line of text, a table and curves."""

import csv
import io
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from rsfast.evaluation.plots import chart
from rsfast.files import write_atomically

LOSSES = {"box": "Box loss", "cls": "Class loss", "dfl": "Distribution focal loss"}
SCORES = {"map50": "mAP50", "map50_95": "mAP50-95"}, {"precision": "Precision", "recall": "Recall"}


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
    precision: float
    recall: float

    def line(self, epochs: int) -> str:
        dfl = "" if self.dfl is None else f"dfl {self.dfl:.3f}  "
        return (
            f"epoch {self.epoch:>{len(str(epochs))}}/{epochs}  "
            f"box {self.box:.3f}  cls {self.cls:.3f}  {dfl}mAP50 {self.map50:.3f}  "
            f"mAP50-95 {self.map50_95:.3f}  {self.seconds:.{self.seconds < 10:d}f} s"
        )


def best_of(history: Sequence[Epoch]) -> Epoch:
    """By mAP50-95, and the later of equals."""
    return max(reversed(history), key=lambda epoch: epoch.map50_95)


def write_table(history: Sequence[Epoch], path: Path) -> None:
    rows = ([value and round(value, 5) for value in astuple(epoch)] for epoch in history)
    csv.writer(text := io.StringIO()).writerows([[field.name for field in fields(Epoch)], *rows])
    write_atomically(path, text.getvalue().encode())


def plot_curves(history: Sequence[Epoch], path: Path) -> None:
    losses = {key: name for key, name in LOSSES.items() if getattr(history[0], key) is not None}
    epochs, marker = [epoch.epoch for epoch in history], "o" if len(history) <= 30 else ""
    with chart(path, 13, 4) as figure:
        panels = figure.subplots(1, 3)
        titles = ("Training", "Validation", "Validation, at the best F1")
        for axes, title, series in zip(panels, titles, (losses, *SCORES), strict=True):
            for key, name in series.items():
                values = [getattr(epoch, key) for epoch in history]
                axes.plot(epochs, values, label=name, marker=marker, markersize=3)
            if series is not losses:
                axes.axvline(
                    best_of(history).epoch, color="0.6", linestyle=":", label="Best weights"
                )
            axes.set(title=title, xlabel="Epoch", ylim=(0, None if series is losses else 1))
            axes.locator_params("x", integer=True, min_n_ticks=1)
            axes.grid(color="0.92")
            axes.legend(frameon=False)
