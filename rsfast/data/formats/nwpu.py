"""NWPU VHR-10."""

import re
from collections.abc import Iterator
from pathlib import Path

from rsfast.data.formats.boxes import Label
from rsfast.data.formats.collection import Collection
from rsfast.data.formats.folder import Folder
from rsfast.data.formats.index import ImageIndex
from rsfast.data.formats.text import LabelError

NAMES = (
    "airplane",
    "ship",
    "storage tank",
    "baseball diamond",
    "tennis court",
    "basketball court",
    "ground track field",
    "harbor",
    "bridge",
    "vehicle",
)
POSITIVES, NEGATIVES, LABELS = "positive image set", "negative image set", "ground truth"
LOOKS_FOR = f"the folders '{POSITIVES}' and '{LABELS}'"

_NUMBER = r"([-+]?\d{1,9}(?:\.\d*)?)"
_COMMA = r"(?:\s*[,;]\s*|\s+)"  # or what a spreadsheet makes of one
_CORNER = rf"\(\s*{_NUMBER}{_COMMA}{_NUMBER}\s*\){_COMMA}"
# Some of the published files have several boxes on one line.
_BOX = re.compile(rf"{_CORNER}{_CORNER}(\d{{1,9}})(?:\.0*)?(?:[\s,;]+|$|(?=\())")


def label_files(folder: Folder) -> list[Path]:
    return _inside(LABELS, folder.labels(".txt"))


def read(found: Collection, files: list[Path]) -> None:
    folder = found.folder
    found.declare(NAMES)
    # Backgrounds are numbered from 001 as well, so their names say nothing about labels.
    positives, negatives = (
        ImageIndex(folder, _inside(name, folder.images)) for name in (POSITIVES, NEGATIVES)
    )
    for path in files:
        with found.reading(path):
            found.add(positives.find(path.name, path), path, found.parse(path, parse))
    for image in negatives.images:
        found.add(image, image, [])
    found.note_unlabelled(positives.images)
    found.read_splits(
        lambda line, *rest: (negatives if NEGATIVES in line.lower() else positives).find(
            line, *rest
        )
    )
    listed = {image for images in found.splits.values() for image in images}
    if "train" in found.splits and listed.isdisjoint(negatives.images):
        for image in negatives.images:
            found.assign(image, "train")


def parse(line: str, number: int) -> Iterator[Label]:
    line, position = line.replace('"', ""), 0
    while position < len(line):
        if (match := _BOX.match(line, position)) is None:
            rest = line[position : position + 60]
            raise LabelError(f"expected (x1,y1),(x2,y2),class, but found {rest!r}")
        x1, y1, x2, y2, kind = map(float, match.groups())
        if not 1 <= kind <= len(NAMES):
            raise LabelError(f"class {kind:.0f} is not one of 1 to {len(NAMES)}")
        yield Label((x1, y1, x2, y2), NAMES[int(kind) - 1], number)
        position = match.end()


def _inside(name: str, paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.parent.name.lower() == name]
