"""DOTA. Each quadrilateral becomes the upright box that encloses it."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rsfast.data.formats.boxes import Label, enclosing
from rsfast.data.formats.collection import Collection
from rsfast.data.formats.folder import Folder
from rsfast.data.formats.index import ImageIndex
from rsfast.data.formats.text import LabelError, fields, first_line, is_number, number

LAYOUT = "x1 y1 x2 y2 x3 y3 x4 y4 name difficult"
LOOKS_FOR = f"a folder labelTxt, or text files of '{LAYOUT}'"
SAMPLED = 50  # files, to tell the format by

_PREAMBLE = re.compile(r"\W*(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)


def label_files(folder: Folder) -> list[Path]:
    texts = folder.labels(".txt")
    if named := [p for p in texts if any(f.lower().startswith("labeltxt") for f in p.parts[-3:-1])]:
        return named
    for path in islice(texts, SAMPLED):
        row = first_line(path, _PREAMBLE)
        if len(row) > 8 and all(map(is_number, row[:8])) and not is_number(row[8]):
            return [other for other in texts if folder.is_label_text(other)]
    return []


def read(found: Collection, files: list[Path]) -> None:
    images = ImageIndex(found.folder, found.folder.images)
    for path in files:
        with found.reading(path):
            found.add(images.find(path.name, path), path, found.parse(path, parse))
    found.note_unlabelled(images.images)
    found.read_splits(images.find)


def parse(line: str, line_number: int) -> Iterator[Label]:
    if _PREAMBLE.match(line):
        return
    row = fields(line)
    words = row[8:]
    difficult = number(words.pop()) if len(words) > 1 and is_number(words[-1]) else 0
    if not words or (len(words) > 1 and is_number(words[0])):
        raise LabelError(f"expected {LAYOUT}, but found {line[:60]!r}")
    corners = [number(field) for field in row[:8]]
    yield Label(enclosing(corners[::2], corners[1::2]), " ".join(words), line_number, difficult > 0)
