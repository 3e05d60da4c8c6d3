"""rsfast train, val, predict and info."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import rsfast
from rsfast.cli.output import Device, Json, print_json, print_table, tell

if TYPE_CHECKING:
    from rsfast.evaluation import Metrics

Data = Annotated[Path, Argument(help="A folder in NWPU VHR-10's layout.")]
WeightsFile = Annotated[
    Path, Option(help="A run's best.safetensors, or an Ultralytics YOLOv8n .pt file.")
]


def train(
    data: Data,
    model: Annotated[
        str | None,
        Option(
            help="The detector to train.",
            show_default="that of rsfast's --weights, or rs-featfusenet",
        ),
    ] = None,
    weights: Annotated[
        Path | None, Option(help="Start from rsfast's weights, or an Ultralytics YOLOv8n .pt file.")
    ] = None,
    epochs: Annotated[int, Option(help="Passes over the training images.")] = 100,
    imgsz: Annotated[int, Option(help="The long side that images are resized to.")] = 640,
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


def predict(
    source: Annotated[Path, Argument(help="An image, or a folder of images.")],
    weights: WeightsFile,
    conf: Annotated[float, Option(min=0, max=1, help="The lowest score to keep.")] = 0.25,
    out: Annotated[
        Path | None,
        Option(help="A picture, or a folder for the pictures.", show_default="new, in runs/"),
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Find objects and draw their boxes."""
    from rsfast.data.images import read_image
    from rsfast.inference.pictures import plan_pictures, save_picture

    detector, records, failed = rsfast.load(weights, device), [], False
    for image, picture in plan_pictures(source, out):
        try:
            pixels = read_image(image)
            found = detector.predict(pixels, conf)
        except ValueError as error:
            tell(f"Error: {error}")
            failed = True
            continue
        save_picture(pixels, found, picture)
        boxes = [{"box": box, "score": score, "name": name} for box, score, name in found.rows()]
        records.append({"image": image, "picture": picture, "detections": boxes})
        if not json:
            counts = Counter(name for _, _, name in found.rows()).most_common()
            summary = ", ".join(f"{count} {name}" for name, count in counts) or "nothing"
            print(f"{image}: {summary} -> {picture}")
    if json:
        print_json(records)
    if failed:
        raise typer.Exit(1)


def info(
    model: Annotated[str, Argument(help="A detector's name.")] = "rs-featfusenet",
    classes: Annotated[int, Option(help="The number of classes.")] = 20,
    imgsz: Annotated[int, Option(help="The side of the image that GFLOPs are counted on.")] = 640,
    json: Json = False,
) -> None:
    """Show a detector's layers, parameters and GFLOPs."""
    from rsfast.models.summary import summarise

    summary = summarise(rsfast.create_model(model, classes), imgsz)
    if json:
        print_json({"model": model, "classes": classes, "imgsz": imgsz, **asdict(summary)})
        return
    rows = [
        (n.name, n.kind, "x".join(map(str, n.output)), f"{n.parameters:,}", f"{n.gflops:.3f}")
        for n in summary.layers
    ]
    print_table(["Layer", "Kind", "Output", "Parameters", "GFLOPs"], rows, text_columns=2)
    print(f"{model}: {summary.parameters:,} parameters, {summary.gflops:.2f} GFLOPs at {imgsz} px.")
    if summary.attention_gflops:
        print(f"Attention's products add {summary.attention_gflops:.2f} GFLOPs.")
