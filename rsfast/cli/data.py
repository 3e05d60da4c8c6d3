"""rsfast data."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rsfast.bands import bands_named
from rsfast.cli.output import Json, print_json, print_table, printable, tell

if TYPE_CHECKING:
    from rsfast.data.summary import Summary

DATA_HELP = (
    "A folder of NWPU, VOC, VEDAI, DOTA, COCO, YOLO or GIS data, or the labels to use within one."
)
Data = Annotated[Path, Argument(help=DATA_HELP)]
Format = Annotated[
    str | None,
    Option(help="nwpu, voc, vedai, dota, coco, yolo or geo.", show_default="the one that is found"),
]
BandSet = Annotated[
    str | None,
    Option(
        help="rgb, ir, rgb+ir, all, or numbers such as 5,3,2.",
        show_default="rgb, or ir if VEDAI has no other",
    ),
]


def data(
    data: Data,
    split: Annotated[str, Option(help="train, val, test, or another that the data names.")] = "all",
    format: Format = None,
    bands: BandSet = None,
    sheet: Annotated[Path | None, Option(help="Draw some labelled images into this file.")] = None,
    to: Annotated[str | None, Option(help="Convert to coco or yolo.")] = None,
    out: Annotated[Path | None, Option(help="A new folder for the converted data.")] = None,
    json: Json = False,
) -> None:
    """Count a data set's boxes, list its problems, draw it, or convert it."""
    from rsfast.data import scan_dataset
    from rsfast.data.conversion import convert
    from rsfast.data.drawing import save_labelled_sheet
    from rsfast.data.summary import summarise

    if (to is None) != (out is None):
        raise ValueError("To convert the data, give both --to and --out.")
    dataset = scan_dataset(data, format, bands_named(bands))
    samples = dataset.split(split)
    if sheet is not None:
        save_labelled_sheet(dataset, samples, sheet)
        tell(f"Drew {sheet}.")
    if to is not None and out is not None and not dataset.errors:
        convert(dataset, to, out, split)
        tell(f"Wrote {out}.")
    summary = summarise(dataset, samples)
    if json:
        print_json(asdict(summary))
    else:
        _print_summary(summary)
    dataset.refuse_errors()


def _print_summary(summary: "Summary") -> None:
    if summary.problems:
        print("\n".join(map(printable, summary.problems)))
    print_table(
        ["Class", "Boxes", "Images", "Least px", "Median px", "Largest px"],
        [
            (name, boxes, summary.class_images[name], *summary.class_sizes.get(name, "---"))
            for name, boxes in summary.classes.items()
        ],
    )
    sizes = ", ".join(f"{count:,} {size}" for size, count in summary.sizes.items())
    print(f"Format: {summary.format}")
    print(f"Images: {summary.images:,}, of which {summary.backgrounds:,} without a box")
    if summary.splits:
        print("Splits:", ", ".join(f"{name} {count:,}" for name, count in summary.splits.items()))
    ignored = f", beside {summary.ignored:,} that are ignored" if summary.ignored else ""
    print(f"Boxes: {summary.boxes:,} ({sizes}){ignored}")
    errors = f", of which the first {summary.errors:,} must be put right" if summary.errors else ""
    print(f"Problems: {len(summary.problems):,}{errors}")
