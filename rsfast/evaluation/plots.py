"""Charts of a validation. matplotlib is imported only here, and pyplot's state is left alone."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rsfast.evaluation.metrics import Metrics
from rsfast.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CURVES, MOST_ROWS = 20, 40  # the classes with the most boxes are shown
# A class may have $ or \ in its name.
STYLE = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}


@contextmanager
def chart(path: Path, width: float, height: float) -> Iterator["Figure"]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield (figure := Figure((width, height), 110, layout="constrained"))
        figure.savefig(content := io.BytesIO(), format="png")
    write_atomically(path, content.getvalue())


def plot_precision_and_recall(metrics: Metrics, path: Path) -> None:
    from matplotlib import colormaps

    recalls, classes = np.linspace(0, 1, 101), metrics.classes
    shown = dict(Counter({name: c.boxes for name, c in classes.items()}).most_common(MOST_CURVES))
    with chart(path, 9, 5.5) as figure:
        axes, texts = figure.subplots(), []
        lines: list[Any] = []
        for name, own in classes.items():
            if name not in shown:
                axes.plot(recalls, own.pr_curve, color="0.85", linewidth=0.6, zorder=0)
                continue
            colour, dashes = colormaps["tab10"](len(lines) % 10), "-" if len(lines) < 10 else "--"
            lines += axes.plot(recalls, own.pr_curve, dashes, color=colour, linewidth=1.2)
            texts.append(f"{own.ap50:.3f}  {_short(name)}")
        mean = np.mean([own.pr_curve for own in classes.values()], axis=0)
        lines += axes.plot(recalls, mean, color="black", linewidth=2.8)
        texts.append(f"{metrics.map50:.3f}  mean")
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.set_title("Precision and recall at IoU 0.5")
        figure.legend(lines, texts, loc="outside right upper", title="AP50", frameon=False)


def plot_confusions(metrics: Metrics, path: Path) -> None:
    weights = Counter({name: 10**9 + c.boxes for name, c in metrics.classes.items()})
    weights.update(c.found for c in metrics.confusions if c.found is not None)
    commonest = dict(weights.most_common(MOST_ROWS))
    names: list[str | None] = [*(name for name in weights if name in commonest), None]
    places, counts = {name: i for i, name in enumerate(names)}, np.zeros((len(names),) * 2, int)
    for c in metrics.confusions:
        if c.labelled in places and c.found in places:
            counts[places[c.labelled], places[c.found]] = c.count
    shares, side = counts / counts.sum(1, keepdims=True).clip(1), 3.5 + 0.36 * len(names)
    with chart(path, side + 0.8, side) as figure:
        axes, texts = figure.subplots(), [_short(name) for name in names if name is not None]
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(image, label="Share of the row", shrink=0.7)
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if shares[row, column] > 0.55 else "black"
            count = str(counts[row, column])
            axes.text(column, row, count, ha="center", va="center", color=colour, fontsize=8)
        slanted: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(names)), [*texts, "(missed)"], **slanted)
        axes.set_yticks(range(len(names)), [*texts, "(no object)"])
        part = f", {MOST_ROWS} commonest classes" if len(weights) > MOST_ROWS else ""
        axes.set(xlabel="Found as", ylabel="Labelled as")
        axes.set_title(f"Boxes at IoU 0.5, scores from {metrics.conf:.3f}{part}")


def _short(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= 28 else f"{name[:27]}…"
