"""Options and printing that the commands share. Results go to stdout, everything else to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
]
WeightsFile = Annotated[
    Path, typer.Option(help="A run's best.safetensors, or an Ultralytics YOLOv8n .pt file.")
]
Backbone = Annotated[
    str | None, typer.Option(help="Of ssd and fessd: vgg16 or resnet18.", show_default="vgg16")
]
USUAL_IMGSZ = "640, or 300 for ssd and fessd"


def tell(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def printable(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, default=str))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    """The first `text_columns` are set left, and the others right."""
    columns = (
        Column(header, justify="left" if i < text_columns else "right", overflow="fold")
        for i, header in enumerate(headers)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    width = None if sys.stdout.isatty() else 200
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
