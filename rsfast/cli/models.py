"""rsfast info and export."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rsfast
from rsfast.cli.output import USUAL_IMGSZ, Backbone, Json, WeightsFile, print_json, print_table

if TYPE_CHECKING:
    from rsfast.models.summary import Summary


def info(
    model: Annotated[str | None, Argument(help="A detector's name.", show_default="all")] = None,
    classes: Annotated[int, Option(help="The number of classes.")] = 20,
    imgsz: Annotated[
        int | None,
        Option(help="The side of the image that GFLOPs are counted on.", show_default=USUAL_IMGSZ),
    ] = None,
    backbone: Backbone = None,
    json: Json = False,
) -> None:
    """List the detectors with their parameters and GFLOPs, or show one's layers."""
    from rsfast.models.summary import summarise, summarise_all

    if model is None:
        _print_models(summarise_all(classes, imgsz, backbone), json)
    elif json:
        print_json(asdict(summarise(model, classes, imgsz, backbone)))
    else:
        _print_layers(summarise(model, classes, imgsz, backbone))


def _print_models(summaries: list["Summary"], json: bool) -> None:
    if json:
        print_json([{k: v for k, v in vars(s).items() if k != "layers"} for s in summaries])
        return
    rows = [(s.model, s.imgsz, f"{s.parameters:,}", f"{s.gflops:.2f}") for s in summaries]
    print_table(["Model", "Size", "Parameters", "GFLOPs"], rows)
    print("ssd takes any of -sfe, -dfe, -sam and -fpam, and fessd any of -no-sfe and so on.")


def _print_layers(s: "Summary") -> None:
    rows = [
        (n.name, n.kind, "x".join(map(str, n.output)), f"{n.parameters:,}", f"{n.gflops:.3f}")
        for n in s.layers
    ]
    print_table(["Layer", "Kind", "Output", "Parameters", "GFLOPs"], rows, text_columns=2)
    print(f"{s.model}: {s.parameters:,} parameters, {s.gflops:.2f} GFLOPs at {s.imgsz} px.")
    if s.attention_gflops:
        print(f"Attention's products add {s.attention_gflops:.2f} GFLOPs.")


def export(
    weights: WeightsFile = None,
    out: Annotated[
        Path | None,
        Option(help="The file to write.", show_default="beside the weights"),
    ] = None,
    json: Json = False,
) -> None:
    """Write a detector as ONNX, and check it in ONNX Runtime."""
    from rsfast.models.weights import BUNDLED

    out = out or (weights or Path(BUNDLED.name)).with_suffix(".onnx")
    difference = rsfast.export(rsfast.load(weights, "cpu"), out)
    if json:
        print_json({"model": out, "difference": difference})
    else:
        print(f"Wrote {out}. ONNX Runtime's scores are within {difference:.1g} of PyTorch's.")
