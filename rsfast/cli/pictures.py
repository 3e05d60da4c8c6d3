"""rsfast predict and explain."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import rsfast
from rsfast.bands import Bands
from rsfast.cli.output import Device, Json, WeightsFile, print_json, tell

if TYPE_CHECKING:
    from PIL.Image import Image

    from rsfast.inference import Detections

Source = Annotated[Path, Argument(help="An image, or a folder of images.")]
Conf = Annotated[float, Option(min=0, max=1, help="The lowest score to keep.")]
Out = Annotated[
    Path | None,
    Option(help="A picture, or a folder for the pictures.", show_default="new, in runs/"),
]


def predict(
    source: Source,
    weights: WeightsFile,
    conf: Conf = 0.25,
    out: Out = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Find objects and draw their boxes."""
    from rsfast.inference.pictures import plan_pictures

    detector = rsfast.load(weights, device)
    plan = plan_pictures(source, out, "predict", detector.bands)
    _draw_each(lambda image: (image, detector.predict(image, conf)), plan, detector.bands, json)


def explain(
    source: Source,
    weights: WeightsFile,
    layer: Annotated[
        str,
        Option(
            help="A layer that `rsfast info MODEL` lists, or one inside it.",
            show_default="the maps that the head reads",
        ),
    ] = "head",
    name: Annotated[
        str | None, Option("--class", help="Explain only this class.", show_default="all")
    ] = None,
    conf: Conf = 0.25,
    out: Out = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Draw a Grad-CAM heat map under the boxes that it explains."""
    from rsfast.inference import draw_heat
    from rsfast.inference.pictures import plan_pictures

    detector = rsfast.load(weights, device)

    def heated(image: "Image") -> tuple["Image", "Detections"]:
        explanation = rsfast.explain(detector, image, layer, name=name, conf=conf)
        return draw_heat(image, explanation.heat), explanation.found

    _draw_each(heated, plan_pictures(source, out, "explain", detector.bands), detector.bands, json)


def _draw_each(
    look: Callable[["Image"], tuple["Image", "Detections"]],
    plan: list[tuple[Path, Path]],
    bands: Bands,
    json: bool,
) -> None:
    """`look` gives the boxes, and the picture to draw them on."""
    from rsfast.data.images import read_image
    from rsfast.inference.pictures import save_picture

    records, failed = [], False
    for image, picture in plan:
        try:
            pixels = read_image(image, bands)
        except (ValueError, FileNotFoundError) as error:
            tell(f"Error: {error}")
            failed = True
            continue
        background, found = look(pixels)
        save_picture(background, found, picture)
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
