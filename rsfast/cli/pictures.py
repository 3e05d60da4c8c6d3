"""rsfast predict and explain."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import rsfast
from rsfast.cli.output import (
    Device,
    Json,
    Precision,
    Range,
    Scale,
    SourceBands,
    WeightsFile,
    counting_tiles,
    print_json,
    printable,
    tell,
)

if TYPE_CHECKING:
    from rsfast.inference import Outcome

Sources = Annotated[
    list[str], Argument(help="Images or scenes, folders of them, or patterns such as 'a/**/*.tif'.")
]
Conf = Annotated[float, Option(min=0, max=1, help="The lowest score to keep.")]


def predict(
    source: Sources,
    weights: WeightsFile = None,
    conf: Conf = 0.25,
    iou: Annotated[
        float | None,
        Option(
            help="Drop the worse of two boxes that overlap by more.",
            show_default="0.7, or 0.45 for ssd and fessd",
        ),
    ] = None,
    out: Annotated[
        list[Path] | None,
        Option(
            help="A .geojson, .gpkg, .json (COCO) or .csv file, a picture, or a folder. "
            "Repeat it for several.",
            show_default="a new folder in runs/",
        ),
    ] = None,
    format: Annotated[
        str | None,
        Option(
            help="Each image's files in a folder: any of picture,geojson,gpkg,coco,csv.",
            show_default="picture, and geojson where it has map coordinates",
        ),
    ] = None,
    scale: Scale = None,
    overlap: Annotated[
        float, Option(help="The share of a tile's side that its neighbour has too.")
    ] = 0.2,
    bands: SourceBands = None,
    value_range: Range = None,
    precision: Precision = "auto",
    device: Device = None,
    json: Json = False,
) -> None:
    """Find objects in images or whole scenes, and write or draw their boxes."""
    from rsfast.inference import predict_files
    from rsfast.ops.devices import resolve_device
    from rsfast.processes import own_device

    detector = rsfast.load(weights, own_device(resolve_device(device)), precision)
    formats = format.replace(",", " ").split() if format else ()
    options = {"conf": conf, "iou": iou, "scale": scale, "overlap": overlap, "bands": bands}
    with counting_tiles() as progress:
        _report(
            predict_files(
                detector,
                source,
                out or (),
                formats=formats,
                progress=progress,
                value_range=value_range,
                **options,
            ),
            json,
        )


def explain(
    source: Sources,
    weights: WeightsFile = None,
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
    out: Annotated[
        Path | None,
        Option(help="A picture, or a folder for the pictures.", show_default="new, in runs/"),
    ] = None,
    bands: SourceBands = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Draw a Grad-CAM heat map under the boxes that it explains."""
    from rsfast.files import save_image
    from rsfast.inference import Outcome, draw, draw_heat
    from rsfast.inference.detections import Options
    from rsfast.inference.outputs import find_images, plan_outputs

    detector, options = rsfast.load(weights, device), Options(bands=bands)
    images = find_images(source, read := detector.bands_for(options))

    def outcomes() -> Iterator[Outcome]:
        for image, files in plan_outputs(images, read, [out] if out else [], "explain").own.items():
            try:
                raster = detector.open(image, options)
            except (ValueError, FileNotFoundError) as error:
                yield Outcome(image, None, [], str(error))
                continue
            with raster:
                explanation = rsfast.explain(detector, raster, layer, name=name, conf=conf)
                save_image(draw(draw_heat(raster, explanation.heat), explanation.found), files[0])
            yield Outcome(image, explanation.found, files)

    _report(outcomes(), json)


def _report(outcomes: Iterable["Outcome"], json: bool) -> None:
    from rsfast.data.images import PICTURE_SUFFIXES
    from rsfast.processes import is_first_process

    records: list[dict[str, Any]] = []
    failed = False
    for image, found, files, error in outcomes:
        if found is None:
            tell(f"Error: {error}")
            failed = True
        elif json:
            boxes = [
                {"box": box, "score": score, "name": name} for box, score, name in found.rows()
            ]
            picture = next(
                (path for path in files if path.suffix.lower() in PICTURE_SUFFIXES), None
            )
            records.append(
                {"image": image, "picture": picture, "files": files, "detections": boxes}
            )
        else:
            counts = Counter(name for _, _, name in found.rows()).most_common()
            summary = ", ".join(f"{count} {name}" for name, count in counts) or "nothing"
            print(printable(f"{image}: {summary} -> {', '.join(map(str, files))}"))
    if json and is_first_process():
        print_json(records)
    if failed:
        raise typer.Exit(1)
