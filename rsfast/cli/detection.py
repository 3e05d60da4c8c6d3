"""rsfast train and val."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rsfast
from rsfast.cli.output import (
    USUAL_IMGSZ,
    Backbone,
    Device,
    Json,
    WeightsFile,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from rsfast.evaluation import Metrics

Data = Annotated[Path, Argument(help="A folder in NWPU VHR-10's layout.")]


def train(
    data: Data,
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
    epochs: Annotated[int, Option(help="Passes over the training images.")] = 100,
    backbone: Backbone = None,
    pretrained: Annotated[
        bool, Option(help="Start ssd, fessd or mobilenetv3 from a downloaded ImageNet backbone.")
    ] = False,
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
    imgsz: Annotated[
        int | None,
        Option(help="The long side that images are resized to.", show_default=USUAL_IMGSZ),
    ] = None,
    batch: Annotated[int, Option(help="Images for each update.")] = 16,
    device: Device = None,
    precision: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    seed: Annotated[int, Option(help="Of the initial weights and the augmentation.")] = 0,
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
    result = rsfast.train(
        data,
        model,
        epochs,
        weights=weights,
        backbone=backbone,
        pretrained=pretrained,
        box_loss=box_loss,
        gamma=gamma,
        focus=focus,
        imgsz=imgsz,
        batch=batch,
        device=device,
        precision=precision,
        seed=seed,
        cache=cache,
        graphs=graphs,
        out=out,
    )
    if json:
        print_json(asdict(result))
    else:
        _print_metrics(result.metrics)
        print(f"Best weights: {result.best}")


def val(
    data: Data,
    weights: WeightsFile,
    split: Annotated[
        str | None,
        Option(help="train, val, test or all.", show_default="val, or all without split lists"),
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Measure a detector's mAP."""
    metrics = rsfast.evaluate(rsfast.load(weights, device), data, split)
    if json:
        print_json(asdict(metrics))
    else:
        _print_metrics(metrics)


def _print_metrics(metrics: "Metrics") -> None:
    rows = [(name, c.boxes, c.ap50, c.ap50_95) for name, c in metrics.classes.items()]
    rows.append(("mean (mAP)", metrics.boxes, metrics.map50, metrics.map50_95))
    print_table(
        ["Class", "Boxes", "AP50", "AP50-95"],
        [(name, boxes, f"{ap50:.3f}", f"{ap:.3f}") for name, boxes, ap50, ap in rows],
    )
    print(
        f"{metrics.images} images, COCO's protocol, up to {metrics.max_detections} detections "
        "for each image and class."
    )
