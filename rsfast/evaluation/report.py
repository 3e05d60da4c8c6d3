"""A validation's files: its figures, its charts, and some predictions beside their labels."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rsfast.data import Sample
from rsfast.data.drawing import COLUMNS, draw_sheet, excerpt, marks_of, varied
from rsfast.evaluation.metrics import Metrics
from rsfast.evaluation.plots import plot_confusions, plot_precision_and_recall
from rsfast.files import save_image, write_atomically
from rsfast.framing import FIT, Scale
from rsfast.inference import Detector
from rsfast.inference.detections import Options
from rsfast.inference.drawing import marks_for
from rsfast.names import positions_of

FIGURES, PR_CURVES = "metrics.json", "pr_curves.png"
CONFUSIONS, PREDICTIONS = "confusion_matrix.png", "predictions.png"
FILES = (FIGURES, PR_CURVES, CONFUSIONS, PREDICTIONS)
MOST_DRAWN = 1000  # detections on an image


def write_report(
    metrics: Metrics,
    detector: Detector,
    samples: Sequence[Sample],
    names: Sequence[str],
    folder: Path,
    options: Options = Options(),  # noqa: B008
) -> None:
    write_atomically(folder / FIGURES, json.dumps(metrics.without_curves(), indent=2).encode())
    plot_precision_and_recall(metrics, folder / PR_CURVES)
    plot_confusions(metrics, folder / CONFUSIONS)

    # A class has one colour on both sides, whatever the model's order.
    colours, pictures = positions_of(detector.names, names), []
    framing = detector.framing_for(options)
    for sample in varied(samples, 2 * COLUMNS):
        scale: Scale = FIT
        if framing.is_scene(sample.size):
            sample, scale = (
                excerpt(sample, 0, round(2 * framing.imgsz / framing.scale)),
                framing.scale,
            )
        with detector.open(sample.image, options, sample.window) as raster:
            found = detector.detect_in(raster, replace(options, conf=metrics.conf, scale=scale))
            image = raster.picture()
        marks = marks_for(found)[-MOST_DRAWN:]
        marks = [(box, colours[label or 0], text) for box, label, text in marks]
        pictures.append((image, marks_of(sample, names), f"{sample.image.name}: labelled"))
        pictures.append((image, marks, f"found, with scores over {metrics.conf:.3f}"))
    save_image(draw_sheet(pictures), folder / PREDICTIONS)
