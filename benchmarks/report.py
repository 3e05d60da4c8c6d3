"""The benchmarks' tables and plot."""

from statistics import median
from typing import NamedTuple

from benchmarks.papers import Printed
from rsfast.diagnostics.speed import Comparison
from rsfast.models.summary import Summary


class Row(NamedTuple):
    table: str
    precision: str
    found: Comparison
    target: float | None


class Result(NamedTuple):
    """A cost beside Ultralytics'."""

    work: str
    unit: str
    ours: float
    theirs: float
    way: str
    target: float | None = None

    @classmethod
    def of(cls, work, found, target):
        way = found.fastest_peer
        return cls(work, "ms", found.fused_ms["channels-last"], found.peer_ms[way], way, target)

    @property
    def gain(self):
        return self.theirs / self.ours

    def cells(self):
        def amount(value):
            decimals = 0 if value >= 100 else 1 if self.unit else 3
            return f"{value:,.{decimals}f} {self.unit}".strip()

        return {
            "Work": self.work,
            "rsfast": amount(self.ours),
            "Ultralytics": amount(self.theirs),
            "Its way": self.way,
            "Gain": f"{self.gain:.2f}x",
            "Target": f"{self.target:.3g}x" if self.target else "",
        }


class Acceleration(NamedTuple):
    """A model's milliseconds after and before rsfast.accelerate, by memory format."""

    case: str
    work: str
    after: dict[str, float]
    before: dict[str, float]
    target: float

    @property
    def gain(self):
        """As it is printed. The timings are no finer."""
        return round(min(self.before[n] / self.after[n] for n in self.after), 2)

    def cells(self):
        layouts = list(reversed(self.after))
        return {
            "Case": self.case,
            "Work": self.work,
            "Accelerated ms": " / ".join(f"{self.after[n]:.4g}" for n in layouts),
            "Eager ms": " / ".join(f"{self.before[n]:.4g}" for n in layouts),
            "Speed-up": " / ".join(f"{self.before[n] / self.after[n]:.2f}x" for n in layouts),
        }


class Scan(NamedTuple):
    """`rsfast data` on so many files, from the start of the process to its end."""

    files: int
    seconds: float
    computing: float  # seconds of user time, in all its processes
    limit: float
    target: float = 1

    @property
    def gain(self):
        return self.limit / self.seconds

    def cells(self):
        return {
            "VOC files": f"{self.files:,}",
            "Seconds": f"{self.seconds:.1f}",
            "Processor microseconds a file": f"{1e6 * self.computing / self.files:.0f}",
            "Limit in seconds": f"{self.limit:.0f}",
        }


class Inference(NamedTuple):
    """A cost beside a peer's, or beside a limit."""

    work: str
    unit: str
    ours: float
    theirs: float
    peer: str
    target: float | None = None

    @property
    def gain(self):
        return self.theirs / self.ours

    def cells(self):
        cells = Result(*self).cells()
        cells["Gain"] *= self.peer != "the limit"
        cells["Target"] *= self.peer != "the limit"
        return {{"Ultralytics": "Peer", "Its way": "Which"}.get(k, k): v for k, v in cells.items()}


class Accuracy(NamedTuple):
    """mAP in points, which may lose up to `room` of them."""

    work: str
    found: tuple[float, float]
    baseline: tuple[float, float]
    room: float
    target: float = 1

    @property
    def gain(self):
        return float(
            all(b - a <= self.room for a, b in zip(self.found, self.baseline, strict=True))
        )

    def cells(self):
        return {
            "Way": self.work,
            "mAP50": f"{self.found[0]:.2f}",
            "mAP50-95": f"{self.found[1]:.2f}",
            "The images alone, in float32": "{:.2f} and {:.2f}".format(*self.baseline),
            "May lose": f"{self.room:g}",
        }


def milliseconds(times, name=""):
    return " / ".join(
        f"{times[way + name]:,.{times[way + name] < 10:d}f}" for way in ("fused", "eager")
    )


class Model(NamedTuple):
    summary: Summary
    backbone: str | None
    printed: Printed
    precision: str
    latency: dict[str, float]
    step: dict[str, float]
    target: float = 1

    @property
    def gain(self):
        return self.step["eager"] / self.step["fused"]

    def cells(self):
        return {
            "Model": f"`{self.summary.model}`" + (f" on {self.backbone}" if self.backbone else ""),
            "Parameters": f"{self.summary.parameters:,}",
            "GFLOPs": f"{self.summary.gflops:.2f}",
            "Paper's GFLOPs": str(self.printed.gflops or ""),
            "Paper's mAP50": str(self.printed.map50 or ""),
            "Precision": self.precision,
            "Latency ms": milliseconds(self.latency),
            "Gain": f"{self.latency['eager'] / self.latency['fused']:.2f}x",
            "Step ms": milliseconds(self.step),
            "Step's gain": f"{self.gain:.2f}x",
        }


class Floor(NamedTuple):
    """A step, and its convolutions alone."""

    case: str
    precision: str
    times: dict[str, float]
    target: float = 1

    @property
    def gain(self):
        return self.times["eager"] / self.times["fused"]

    def cells(self):
        share = self.times["fused convolutions"] / self.times["fused"]
        return {
            "Case": self.case,
            "Precision": self.precision,
            "Step ms": milliseconds(self.times),
            "Gain": f"{self.gain:.2f}x",
            "Convolutions alone ms": milliseconds(self.times, " convolutions"),
            "Their share of the fused step": f"{share:.0%}",
        }


class Trial(NamedTuple):
    """One drawn case. Gains are over eager PyTorch in the same memory format."""

    title: str
    gain: float
    first_gain: float  # of the first call
    share: float  # of the machine's limit


class Sweep(NamedTuple):
    subject: str
    trials: list[Trial]
    target: float = 1

    @property
    def gain(self):
        return min(trial.gain for trial in self.trials)

    def cells(self):
        _, gains, firsts, shares = zip(*self.trials, strict=True)
        return {
            "Subject": self.subject,
            "Slower": f"{sum(gain < 1 for gain in gains)} of {len(gains)}",
            "Least / median / most gain": " / ".join(
                f"{pick(gains):.2f}x" for pick in (min, median, max)
            ),
            "First call": f"{median(firsts):.1f}x",
            "Median / most share of the limit": f"{median(shares):.0%} / {max(shares):.0%}",
            "The least is at": min(self.trials, key=lambda trial: trial.gain).title,
        }


def cells(row):
    found, layouts = row.found, list(reversed(row.found.fused_ms))
    return {
        "Case": found.title,
        "Work": f"{'step' if found.training else 'inference'}, {row.precision}",
        "Fused ms": " / ".join(
            f"{found.fused_ms[layout]:.{4 if found.fused_ms[layout] > 999 else 3}g}"
            for layout in layouts
        ),
        "Peer ms": f"{found.peer_ms[found.fastest_peer]:.4g}",
        "Fastest peer": found.fastest_peer,
        "Speed-up": " / ".join(f"{found.speed_up(layout):.2f}x" for layout in layouts),
        **({"Target": f"{row.target:g}x"} if row.target else {}),
        "Kept MB": f"{found.fused_saved_mb:.1f} / {found.eager_saved_mb:.1f}"
        if found.training
        else "",
        "GFLOPs": f"{found.gflops:.2f}",
    }


def tables(results, rows, machine):
    lines = [
        f"# Measured on {machine['device']}",
        "",
        f"torch {machine['torch']}, {machine['kernels']} kernels. `make bench` writes this page,",
        "and [Benchmarks](../../benchmarks.md) gives the method. A pair of times or speed-ups is",
        "for channels-last / NCHW input. Kept is the memory saved for backward, fused / eager.",
    ]
    titles = {
        Result: "Training, against Ultralytics",
        Inference: "Inference",
        Accuracy: "Accuracy of inference",
        Model: "Models, fused / reference",
        Floor: "FESSD's step, fused / reference",
        Sweep: "Sweep, against eager",
        Acceleration: "accelerate",
        Scan: "Scanning data",
    }
    bodies = {}
    for result in sorted(results, key=lambda result: list(titles).index(type(result))):
        bodies.setdefault(titles[type(result)], []).append(result.cells())
    for table in sorted({row.table for row in rows}, reverse=True):
        bodies[table] = [cells(row) for row in rows if row.table == table]
    for table, body in bodies.items():
        grid = [body[0], ["---"] * len(body[0]), *(row.values() for row in body)]
        lines += ["", f"## {table}", "", *(f"| {' | '.join(row)} |" for row in grid)]
    return "\n".join(lines) + "\n"


def plot(rows, path):
    gains = {row.found.title: row.found.speed_up() for row in rows if row.target}
    draw_gains(gains, "Forward + backward: speed-up over the fastest peer", path)


def draw_gains(gains, label, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.7 + 0.3 * len(gains)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": label})
    bars = axes.barh(list(gains), list(gains.values()), color="#2b6cb0")
    axes.invert_yaxis()
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
