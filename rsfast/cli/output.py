"""Options and printing that the commands share. Results go to stdout, everything else to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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
    Path | None,
    typer.Option(
        help="A run's best.safetensors, or an Ultralytics YOLOv8n .pt file.",
        show_default="the bundled model, which is for research only",
    ),
]
Backbone = Annotated[
    str | None, typer.Option(help="Of ssd and fessd: vgg16 or resnet18.", show_default="vgg16")
]
Precision = Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")]
Scale = Annotated[
    str | None,
    typer.Option(
        help="The model's pixels for each of a scene's, or fit to resize every image whole.",
        show_default="auto",
    ),
]
SourceBands = Annotated[
    str | None,
    typer.Option(
        help="The image's bands for the model's, such as 5,3,2.", show_default="as in training"
    ),
]
Range = Annotated[
    str | None,
    typer.Option(
        "--range",
        help="The values that become black and white, such as 0,3000.",
        show_default="as in training, or estimated",
    ),
]
USUAL_IMGSZ = "640, or 300 for ssd and fessd"


def tell(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


@contextmanager
def counting_tiles() -> Iterator[Callable[[Path, int, int], None]]:
    """A bar on a terminal, and elsewhere a line at each tenth of a large scene."""
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    bar = Progress(
        *columns,
        MofNCompleteColumn(),
        console=console,
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("")

    def show(scene: Path, done: int, total: int) -> None:
        if not console.is_terminal:
            if done == total or (total >= 100 and done % (total // 10) == 0):
                tell(f"{scene}: {done:,}/{total:,} tiles")
            return
        if done == 1:
            bar.reset(task, total=total, description=printable(scene.name))
            bar.start()
        bar.update(task, completed=done)
        if done == total:
            bar.stop()

    try:
        yield show
    finally:
        if console.is_terminal:
            bar.stop()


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
