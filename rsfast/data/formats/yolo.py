"""YOLO's text files, with or without a data.yaml. A polygon becomes the box that encloses it."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from rsfast.data.formats.boxes import Label, enclosing
from rsfast.data.formats.collection import FRACTIONS, MOST_CLASSES, Collection
from rsfast.data.formats.folder import Folder
from rsfast.data.formats.index import ImageIndex, stem_of
from rsfast.data.formats.text import LabelError, fields, first_line, is_number, lines, number
from rsfast.data.formats.yolo_settings import Settings, read_settings, settings_file

LOOKS_FOR = "a data.yaml, or a text file of 'class cx cy width height' for each image"
SAMPLED = 200  # files, to tell the format by
LARGEST_FRACTION = 2  # a box may reach past the edge, but more than this is in pixels

Parser = Callable[[str, int], Iterator[Label]]


def has_settings(folder: Folder) -> bool:
    return settings_file(folder) is not None


def label_files(folder: Folder) -> list[Path]:
    texts = [path for path in folder.labels(".txt") if folder.is_label_text(path)]
    if (settings := settings_file(folder)) is not None:
        return [settings, *texts]
    in_place = [p for p in texts if "labels" in (name.lower() for name in p.parts[-3:-1])]
    rows = map(first_line, texts[:: len(texts) // SAMPLED + 1])
    return in_place or (texts if any(len(r) > 4 and is_number(r[0]) for r in rows) else [])


def read(found: Collection, files: list[Path]) -> None:
    settings = Settings(None, {}, False)
    if files[0].suffix.lower() != ".txt":
        settings = read_settings(files.pop(0), found)
    names = settings.names or _listed_names(found)
    parser = partial(parse, names=names, has_keypoints=settings.has_keypoints)
    found.declare(names.values() if names else [])
    if settings.splits:
        _read_listed(found, settings.splits, parser)
    else:
        _read_folder(found, files, parser)
    if not names:
        found.name_by_numbers()


def parse(
    line: str, line_number: int, names: dict[int, str] | None, has_keypoints: bool = False
) -> Iterator[Label]:
    if line.startswith("#"):
        return
    row = fields(line)
    is_box = len(row) in (5, 6) or (has_keypoints and len(row) > 5)  # a sixth is a score
    if not is_box and (len(row) < 7 or len(row) % 2 == 0):
        raise LabelError(
            f"expected class cx cy width height, or a polygon, but found {line[:60]!r}"
        )
    kind, *values = (number(field, fraction=True) for field in (row[:5] if is_box else row))
    if not is_box and "." not in line and len(line.split()) == 1:
        raise LabelError("its commas may part fields or mark decimals. Use decimal points")
    if not kind.is_integer() or int(kind) not in (names or range(MOST_CLASSES)):
        known = f"{min(names)} to {max(names)}" if names else f"0 to {MOST_CLASSES - 1}"
        raise LabelError(f"class {kind:g} is not one of {known}")
    if (largest := max(map(abs, values))) > LARGEST_FRACTION:
        raise LabelError(
            f"{largest:g} looks like pixels, which may be a centre, a corner or a size. "
            "YOLO's values are fractions of the image's width and height"
        )
    if is_box:
        x, y, width, height = values
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        box = enclosing(values[::2], values[1::2])
    yield Label(box, names[int(kind)] if names else str(int(kind)), line_number)


def _read_folder(found: Collection, files: Sequence[Path], parser: Parser) -> None:
    """An image without a label file is a background, if its neighbours have theirs."""
    images, labelled = ImageIndex(found.folder, found.folder.images), set()
    for path in files:
        with found.reading(path):
            if (image := images.find(path.name, path)) is None:
                found.add(None, path, [])
            else:
                labelled.add(image.parent)
                found.add(image, path, found.parse(path, parser), FRACTIONS)
    for image in images.images:
        if image.parent in labelled and not found.has(image):
            found.add(image, image, [])
    found.note_unlabelled(images.images)
    found.read_splits(images.find)


def _read_listed(found: Collection, splits: dict[str | None, list[Path]], parser: Parser) -> None:
    """Labels are beside the images, or where the last `images` of their path is `labels`."""

    @cache
    def texts_in(directory: Path) -> dict[str, Path]:
        names = sorted(os.listdir(directory)) if directory.is_dir() else []
        return {
            stem_of(n): directory / n for n in names if n.lower().endswith(".txt") and n[0] != "."
        }

    @cache
    def labels_for(directory: Path) -> dict[str, Path]:
        parts = directory.absolute().parts
        place = max((i for i, name in enumerate(parts) if name.lower() == "images"), default=None)
        twins = [
            Path(*parts[:place], name, *parts[place + 1 :])
            for name in ("labels", "Labels")
            if place is not None
        ]
        shown = (twin if directory.is_absolute() else Path(os.path.relpath(twin)) for twin in twins)
        return next(filter(None, map(texts_in, shown)), None) or texts_in(directory)

    found.headers.read_ahead([image for images in splits.values() for image in images])
    unused: dict[Path, None] = {}
    for directory in dict.fromkeys(image.parent for images in splits.values() for image in images):
        stems = {stem_of(name) for name in os.listdir(directory) if name.lower()[-4:] != ".txt"}
        unused |= {path: None for stem, path in labels_for(directory).items() if stem not in stems}
    for split, images in splits.items():
        for image in images:
            path = labels_for(image.parent).get(stem_of(image.name))
            with found.reading(path or image):
                if not found.has(image):
                    labels = found.parse(path, parser) if path else []
                    found.add(image, path or image, labels, FRACTIONS)
            found.assign(image, split)
    for path in filter(found.folder.is_label_text, unused):
        found.add(None, path, [])


def _listed_names(found: Collection) -> dict[int, str] | None:
    """From LabelImg's classes.txt or Darknet's .names."""
    folder, lists = found.folder, {}
    for path in folder.named(r"_?classes\.txt", folder.files[".txt"]) + folder.files[".names"]:
        with found.reading(path):
            lists[tuple(name for _, name in lines(path))] = path
    if len(lists) > 1:
        first, second, *_ = lists.values()
        raise ValueError(f"{first} and {second} list different classes. Remove one of them.")
    return dict(enumerate(next(iter(lists), ()))) or None
