"""YOLO's data.yaml: class names, and the images of each split. Its `download` is never run."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rsfast.data.formats.collection import Collection
from rsfast.data.formats.folder import Folder
from rsfast.data.formats.text import LabelError, lines, place, read_text

LARGEST_FILE = 1 << 20
UNLISTED = "unlisted"  # rsfast's own key, for images that are in no split
SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
NOTHING = ("", "null", "~", "None")

_NAMES_KEY = re.compile(rb"""(?m)(?:^|[{,\r])(?:\xef\xbb\xbf)?[ \t]*["']?(?:names|nc)["']? *:""")


class Settings(NamedTuple):
    names: dict[int, str] | None
    splits: dict[str | None, list[Path]]
    has_keypoints: bool


def settings_file(folder: Folder) -> Path | None:
    files = [path for path in folder.labels(".yaml", ".yml") if _names_classes(path)]
    usual = folder.named(r"data(set)?\.ya?ml", files) or files
    outermost = [path for path in usual if len(path.parts) == min(len(p.parts) for p in usual)]
    if len(outermost) > 1:
        raise ValueError(f"Both {outermost[0]} and {outermost[1]} describe data. Name one of them.")
    return next(iter(outermost), None)


def read_settings(path: Path, found: Collection) -> Settings:
    try:
        # This loader leaves every value a string, so that a class may be called no or 007.
        document = yaml.load(read_text(path, LARGEST_FILE), yaml.BaseLoader)
        if not isinstance(document, dict):
            raise LabelError("must map keys such as train, val and names to values")
        base = _strings(document, "path")
        bases = [path.parent / base[0], Path(base[0])] if base else []
        splits: dict[str | None, list[Path]] = {}
        for key in (*SPLITS, UNLISTED):
            for entry in _strings(document, key):
                images = list(_images(entry, [*bases, path.parent], found))
                if not images:
                    found.note(path, None, f"there are no images in its {key}, {entry!r}")
                splits.setdefault(SPLITS.get(key), []).extend(images)
        return Settings(_names(document), splits, "kpt_shape" in document)
    except LabelError as error:
        raise ValueError(f"{path}: {error}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = place(path, mark and mark.line + 1)
        raise ValueError(f"{where}: is not sound YAML ({cause or type(error).__name__}).") from None


def _names_classes(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(LARGEST_FILE).replace(b"\0", b"")
    return bool(_NAMES_KEY.search(head)) and b"backbone:" not in head  # a model's file has nc too


def _names(document: dict[str, Any]) -> dict[int, str] | None:
    names = document.get("names") or {}
    names = {str(i): name for i, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(
        key.isdecimal() and len(key) < 9 and isinstance(name, str) and name.strip()
        for key, name in names.items()
    ):
        raise LabelError("names must be a list, or map each class's number to its name")
    count = document.get("nc", "")
    if not names and isinstance(count, str) and count.isdecimal() and len(count) < 5:
        return {number: str(number) for number in range(int(count))}
    if names and count not in (*NOTHING, str(len(names))):
        raise LabelError(f"nc is not {len(names)}, the number of its names")
    return dict(sorted((int(key), name.strip()) for key, name in names.items())) or None


def _strings(document: dict[str, Any], key: str) -> list[str]:
    values = document.get(key, [])
    values = values if isinstance(values, list) else [values]
    if not all(isinstance(value, str) for value in values):
        raise LabelError(f"{key} must be a path, or a list of paths")
    return [value.replace("\\", "/") for value in dict.fromkeys(values) if value not in NOTHING]


def _located(entry: str, bases: list[Path]) -> Path | None:
    """Paths from another machine, and Roboflow's ../train, are looked for by their ends."""
    parts = Path(entry).parts
    starts = [1] if parts[:1] == ("..",) else []  # before a neighbour's folder of that name
    for start in [*starts, *range(max(1, len(parts) - 1))]:
        for base in bases:
            if os.path.exists(candidate := base.joinpath(*parts[start:])):
                return Path(os.path.normpath(candidate))
    return None


def _images(entry: str, bases: list[Path], found: Collection) -> Iterator[Path]:
    if (located := _located(entry, bases)) is None:
        return
    if located.is_dir():
        yield from Folder(located).images
        return
    missing = []
    with found.reading(located):
        for number, line in lines(located):
            if image := _located(line.replace("\\", "/"), [located.parent, *bases]):
                yield image
            else:
                missing.append((number, line))
    found.note_missing(located, missing)
