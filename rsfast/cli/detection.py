"""rsfast train, val and ablate."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rsfast
from rsfast.cli.data import DATA_HELP, BandSet, Data, Format
from rsfast.cli.output import (
    USUAL_IMGSZ,
    Backbone,
    Device,
    Json,
    Precision,
    Range,
    Scale,
    SourceBands,
    WeightsFile,
    counting_tiles,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from rsfast.evaluation import Metrics

Imgsz = Annotated[
    int | None,
    Option(
        help="The long side that images are resized to, and a crop's side.",
        show_default=USUAL_IMGSZ,
    ),
]
Batch = Annotated[
    int | None,
    Option(
        help="Images for each update, over all processes.",
        show_default="4 to 16, by the number of images",
    ),
]


def train(
    data: Annotated[Path | None, Argument(help=DATA_HELP, show_default=False)] = None,
    model: Annotated[
        str | None,
        Option(
            help="The detector to train. `rsfast info` lists them.",
            show_default="that of rsfast's --weights, or rs-featfusenet",
        ),
    ] = None,
    weights: Annotated[
        Path | None, Option(help="Start from rsfast's weights, or an Ultralytics YOLOv8n .pt file.")
    ] = None,
    epochs: Annotated[
        int | None, Option(help="Passes over the training images.", show_default="100")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, or with the latest.")
    ] = False,
    format: Format = None,
    bands: BandSet = None,
    value_range: Range = None,
    scale: Scale = None,
    split: Annotated[
        str | None, Option(help="The split to train on.", show_default="train")
    ] = None,
    val_split: Annotated[
        str | None, Option(help="The split to validate on.", show_default="val")
    ] = None,
    backbone: Backbone = None,
    pretrained: Annotated[
        bool | None,
        Option(help="Start ssd, fessd or mobilenetv3 from a downloaded ImageNet backbone."),
    ] = None,
    box_loss: Annotated[
        str | None,
        Option(
            help="ciou, focal-ciou, giou, diou, siou, wiou-v2, wiou-v3 or iou.",
            show_default="the model's",
        ),
    ] = None,
    gamma: Annotated[
        float | None,
        Option(
            help="The exponent of the box loss's focal weight, or of fessd's class loss.",
            show_default="the loss's",
        ),
    ] = None,
    focus: Annotated[
        str | None, Option(help="Which boxes gamma favours: hard or easy.", show_default="hard")
    ] = None,
    esha_residual: Annotated[
        bool | None, Option(help="Whether ESHA adds its input to its output.", show_default="yes")
    ] = None,
    imgsz: Imgsz = None,
    batch: Batch = None,
    device: Device = None,
    precision: Annotated[
        str | None, Option(help="auto, float32, bfloat16 or float16.", show_default="auto")
    ] = None,
    seed: Annotated[
        int | None, Option(help="Of the initial weights and the augmentation.", show_default="0")
    ] = None,
    sync_bn: Annotated[
        bool | None, Option("--sync-bn", help="Under torchrun on GPUs, use SyncBatchNorm.")
    ] = None,
    cache: Annotated[
        float | None,
        Option(
            help="GB of decoded images to keep.",
            show_default="4, or a quarter of a GPU's free memory",
        ),
    ] = None,
    graphs: Annotated[bool, Option(help="On a GPU, replay each step from a CUDA graph.")] = True,
    out: Annotated[
        Path | None, Option(help="The run's folder.", show_default="new, in runs/")
    ] = None,
    json: Json = False,
) -> None:
    """Train a detector."""
    options = {key: value for key, value in locals().items() if key != "json"}
    result = rsfast.train(**options)
    if not result.leads:
        return
    if json:
        history = [asdict(epoch) for epoch in result.history]
        paths = {"folder": result.folder, "best": result.best, "last": result.last}
        print_json(paths | {"metrics": result.metrics.without_curves(), "history": history})
    else:
        _print_metrics(result.metrics)
        print(f"Best weights: {result.best}")


def val(
    data: Data,
    weights: WeightsFile = None,
    split: Annotated[
        str | None,
        Option(help="train, val, test or all.", show_default="val, or all without split lists"),
    ] = None,
    format: Format = None,
    max_detections: Annotated[
        int | None,
        Option(
            help="For each image and class. pycocotools takes 100.",
            show_default="300, or more for dense scenes",
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="A folder for the figures and the plots.")] = None,
    scale: Scale = None,
    bands: SourceBands = None,
    value_range: Range = None,
    precision: Precision = "auto",
    device: Device = None,
    json: Json = False,
) -> None:
    """Measure a detector's mAP, precision and recall."""
    detector = rsfast.load(weights, device, precision)
    with counting_tiles() as progress:
        metrics = rsfast.evaluate(
            detector,
            data,
            split,
            format=format,
            max_detections=max_detections,
            out=out,
            scale=scale,
            bands=bands,
            value_range=value_range,
            progress=progress,
        )
    if json:
        print_json(metrics.without_curves())
    else:
        _print_metrics(metrics)


def ablate(
    data: Data,
    epochs: Annotated[int, Option(help="Of each run.")] = 10,
    seeds: Annotated[int, Option(help="Runs of YOLOv8n, and of the whole model.")] = 3,
    format: Format = None,
    imgsz: Imgsz = None,
    batch: Batch = None,
    device: Device = None,
    out: Annotated[Path, Option(help="A folder for the runs and the table.")] = Path(
        "runs", "ablation"
    ),
    json: Json = False,
) -> None:
    """Train each row of RS-FeatFuseNet's ablation. The same command goes on after a stop."""
    options = {key: value for key, value in locals().items() if key != "json"}
    from rsfast.training.ablation import HEADERS

    result = rsfast.ablate(**options)
    if not result.leads:
        return
    if json:
        print_json({"table": result.table, "rows": [asdict(row) for row in result.findings]})
    else:
        print_table(HEADERS, [row.cells() for row in result.findings])
        print(f"Table: {result.table}")


def _print_metrics(m: "Metrics") -> None:
    rows: list[tuple[str, int, *tuple[float | None, ...]]] = [
        (name, c.boxes, c.precision, c.recall, c.f1, c.ap50, c.ap50_95)
        for name, c in m.classes.items()
    ]
    rows.append(("mean (mAP)", m.boxes, m.precision, m.recall, m.f1, m.map50, m.map50_95))
    rows += [
        (f"{size} objects", s.boxes, None, None, None, s.map50, s.map50_95)
        for size, s in m.sizes.items()
    ]
    print_table(
        ["Class", "Boxes", "Precision", "Recall", "F1", "AP50", "AP50-95"],
        [(name, n, *("" if v is None else f"{v:.3f}" for v in rest)) for name, n, *rest in rows],
    )
    print(f"{m.images:,} images, by {m.protocol}.")
    print(f"Precision, recall and F1 are at IoU 0.5, for scores from {m.conf:.3f} (the best F1).")
