"""RS-FeatFuseNet's ablation: a training run for each row and seed, and a table of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from rsfast.files import StrPath, write_atomically
from rsfast.training.run import train

USUAL, TABLE = Path("runs", "ablation"), "ablation.md"
HEADERS = ("Row", "Runs", "mAP50", "mAP50-95")


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    options: dict[str, Any] = field(default_factory=dict)
    repeated: bool = False  # over seeds, to show the noise

    def folder(self, seed: int) -> str:
        options = (f"{key}-{value}".lower() for key, value in self.options.items())
        return "-".join([self.model, *options, f"seed{seed}"])


ROWS = (
    Row("YOLOv8n", "yolov8n", repeated=True),
    Row("+ ESHA", "yolov8n-esha"),
    Row("+ PFEM", "yolov8n-pfem"),
    Row("+ ESHA + PFEM", "yolov8n-esha-pfem"),
    Row("+ Focal-CIoU: RS-FeatFuseNet", "rs-featfusenet", repeated=True),
    Row("RS-FeatFuseNet, ESHA without residual", "rs-featfusenet", {"esha_residual": False}),
    Row("RS-FeatFuseNet, focus on easy boxes", "rs-featfusenet", {"focus": "easy"}),
)


@dataclass(frozen=True)
class Finding:
    """A row's figures for each seed, after the last epoch."""

    title: str
    map50: list[float] = field(default_factory=list)
    map50_95: list[float] = field(default_factory=list)

    def cells(self) -> tuple[str, ...]:
        return self.title, str(len(self.map50)), _points(self.map50), _points(self.map50_95)


@dataclass(frozen=True)
class Ablation:
    table: Path
    findings: list[Finding]
    leads: bool  # under torchrun, true in the one process that wrote the table


def ablate(
    data: StrPath, epochs: int = 10, seeds: int = 3, out: StrPath = USUAL, **options: Any
) -> Ablation:
    """Train each row from scratch, the first and the whole model with each of `seeds` seeds.

    The same call goes on after any stop. The table is written after each run. `options` go to
    `train`.
    """
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, not {seeds}.")
    table, findings = Path(out, TABLE), {row.title: Finding(row.title) for row in ROWS}
    for seed in range(seeds):
        for row in (row for row in ROWS if row.repeated or seed == 0):
            own: dict[str, Any] = dict(
                options, **row.options, out=Path(out, row.folder(seed)), seed=seed
            )
            result = train(data, row.model, epochs, resume=True, **own)
            findings[row.title].map50.append(result.history[-1].map50)
            findings[row.title].map50_95.append(result.history[-1].map50_95)
            if result.leads:
                _write_table([f for f in findings.values() if f.map50], table)
    return Ablation(table, list(findings.values()), result.leads)


def _points(values: Sequence[float]) -> str:
    spread = f" ({100 * min(values):.1f} to {100 * max(values):.1f})" if len(values) > 1 else ""
    return f"{100 * fmean(values):.1f}{spread}"


def _write_table(findings: Sequence[Finding], path: Path) -> None:
    rows = [HEADERS, ["---"] * len(HEADERS), *(finding.cells() for finding in findings)]
    write_atomically(path, "".join(f"| {' | '.join(row)} |\n" for row in rows).encode())
