"""COCO's JSON. Ids may be any numbers or strings, and classes are joined across files by name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rsfast.data.formats.boxes import Box, Label, enclosing
from rsfast.data.formats.collection import Collection
from rsfast.data.formats.folder import Folder, split_named
from rsfast.data.formats.index import ImageIndex
from rsfast.data.formats.text import LabelError, is_number, number, parse_json, read_text

LOOKS_FOR = "a JSON file with images, annotations and categories"
LARGEST_FILE, SAMPLED_BYTES = 2 << 30, 1 << 16

_OWN_KEY = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_BOX_KEY = re.compile(r'"bbox"\s*:')


def label_files(folder: Folder) -> list[Path]:
    files = [path for path in folder.labels(".json") if _OWN_KEY.search(_ends(path))]
    # COCO's own download has keypoints and captions beside them.
    return [p for p in files if not p.name.startswith(("person_keypoints", "captions"))] or files


def read(found: Collection, files: list[Path]) -> None:
    images = ImageIndex(found.folder, found.folder.images)
    for path in files:
        with found.reading(path):
            try:
                _read_file(found, path, images)
            except (KeyError, TypeError, AttributeError) as error:
                raise LabelError(f"is not in COCO's format ({_cause(error)})") from None
    found.note_unlabelled(images.images)
    if not found.splits:
        found.read_splits(images.find)


def _read_file(found: Collection, path: Path, images: ImageIndex) -> None:
    text = read_text(path, LARGEST_FILE)
    document = parse_json(text)
    if "annotations" not in document and "images" in document:  # a test set's
        found.note(path, None, "left out, since it has no annotations")
        return
    names = {key: _name(c) for key, c in _by_id(document, "categories").items()}
    found.declare(names.values())
    entries, labels = _by_id(document, "images"), defaultdict(list)
    for index, (annotation, line) in enumerate(_with_lines(document["annotations"], text)):
        where = f"{line}, annotation {annotation.get('id', index)!s:.40}"
        try:
            image, kind = _id(annotation["image_id"]), _id(annotation["category_id"])
            if kind not in names:
                raise LabelError(f"category_id {kind:.40} is not among the categories")
            if image not in entries:
                found.note(path, where, f"dropped a box of the unlisted image {image:.40}")
            elif (box := _box(annotation)) is None:
                found.note(path, where, "dropped an annotation that has no box")
            else:
                crowd = any(_is_set(annotation.get(key)) for key in ("iscrowd", "ignore"))
                labels[image].append(Label(box, names[kind], where, crowd))
        except (KeyError, TypeError, LabelError) as error:
            found.fail(path, where, LabelError(_cause(error)))

    words = re.split(r"[-_. ]", path.stem)
    split, missing = next(filter(None, map(split_named, words)), found.folder.split_of(path)), []
    for key, entry in entries.items():
        with found.reading(path):
            name = entry.get("file_name") or entry["coco_url"]
            if (file := images.find(name, path, split)) is None:
                missing.append((None, name))
                continue
            sides = [str(entry.get(side)) for side in ("width", "height")]
            frame = (number(sides[0]), number(sides[1])) if all(map(is_number, sides)) else None
            found.add(file, path, labels[key], frame)
            found.assign(file, split, str(path))
    found.note_missing(path, missing)


def _by_id(document: dict[str, Any], section: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for entry in document[section]:
        if entries.setdefault(key := _id(entry["id"]), entry) != entry:
            raise LabelError(f"two of its {section} have the id {key:.40}")
    return entries


def _name(category: dict[str, Any]) -> str:
    if category.get("name") is None or not (name := str(category["name"]).strip().strip("\0")):
        raise LabelError(f"category {_id(category['id']):.40} has no name")
    return name


def _with_lines(annotations: list[dict[str, Any]], text: str) -> Iterator[tuple[Any, int]]:
    """The line of each annotation's bbox, or of the last one before it."""
    keys = _BOX_KEY.finditer(text, max(0, text.find('"annotations"')))
    line, position = 1, 0
    for annotation in annotations:
        if "bbox" in annotation and (key := next(keys, None)):
            line, position = line + text.count("\n", position, key.start()), key.start()
        yield annotation, line


def _box(annotation: dict[str, Any]) -> Box | None:
    if values := annotation.get("bbox"):
        if not isinstance(values, list) or len(values) != 4:
            raise LabelError(f"a bbox must be [x, y, width, height], not {values!r:.60}")
        x, y, width, height = map(_number, values)
        return x, y, x + width, y + height
    polygons = annotation.get("segmentation")
    points = [_number(v) for each in polygons for v in each] if isinstance(polygons, list) else []
    return enclosing(points[::2], points[1::2]) if len(points) > 1 else None


def _number(value: object) -> float:
    return number(str(value))


def _id(value: object) -> str:
    """3, 3.0 and "3" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _is_set(flag: object) -> bool:
    return _id(flag).lower() not in ("0", "false", "none", "")


def _cause(error: Exception) -> str:
    return f"there is no {error}" if isinstance(error, KeyError) else str(error)


def _ends(path: Path) -> bytes:
    """Without the zeros of UTF-16, so that such a file is known and gets its own message."""
    with path.open("rb") as file:
        head = file.read(SAMPLED_BYTES)
        file.seek(max(len(head), path.stat().st_size - SAMPLED_BYTES))
        return (head + file.read()).replace(b"\0", b"")
