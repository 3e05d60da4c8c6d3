"""A data folder's files, listed once, and what the names of its folders say."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path

from rsfast.data.dataset import OUTPUT_MARK
from rsfast.data.images import SUFFIXES

MOST_FILES, DEEPEST = 5_000_000, 12
IMAGES = "images"
# Beside hidden ones. VOC's masks have their images' names.
PASSED_OVER = {"__macosx", "segmentationclass", "segmentationobject"}

_ROLE = r"(?:jpeg)?images?|imgs?|labels?|labeltxt|annotations?|xmls?|instances"
_SPLIT = r"trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?"
_NAMED_SPLIT = re.compile(rf"(?:(?:{_ROLE})[-_ ])?({_SPLIT})[-_ ]?(?:\d{{4}}|set|data|{_ROLE})?")
_NOT_LABELS = re.compile(r"(?i)readme.*|licen[cs]e.*|notes|_?classes|labels|predefined_classes")
_NAMED_ROLE = re.compile(rf"(?:{_ROLE})\b.*|.* bounding boxes|imagesets|main")


def split_named(name: str) -> str | None:
    """For a name such as valid, train2017, instances_val or JPEGImages-test."""
    if match := _NAMED_SPLIT.fullmatch(name.lower()):
        return next(s for s in ("trainval", "train", "val", "test") if match[1].startswith(s))
    return None


def is_for_labels(name: str) -> bool:
    return name.lower().startswith(("annotation", "label", "ground truth"))


class Folder:
    """With `chosen`, a file or a folder inside it, labels are taken from there alone."""

    def __init__(self, root: Path, chosen: Path | None = None) -> None:
        self.root, self.chosen = root, chosen
        self._seen = 0
        self.context = lru_cache(None)(self._context)

    @cached_property
    def files(self) -> dict[str, list[Path]]:
        """By their suffix in lower case, or under IMAGES."""
        found: dict[str, list[Path]] = defaultdict(list)
        self._list(self.root, (), found)
        return found

    @property
    def images(self) -> list[Path]:
        return self.files[IMAGES]

    def labels(self, *suffixes: str) -> list[Path]:
        if self.chosen is not None and self.chosen.is_file():  # a data.yaml needs no listing
            return [self.chosen] if self.chosen.suffix.lower() in suffixes else []
        paths = [path for suffix in suffixes for path in self.files[suffix]]
        return [p for p in paths if self.chosen is None or p.is_relative_to(self.chosen)]

    def named(self, pattern: str, among: Iterable[Path]) -> list[Path]:
        expression = re.compile(pattern, re.IGNORECASE)
        return [path for path in among if expression.fullmatch(path.name)]

    def is_label_text(self, path: Path) -> bool:
        """Whether a text file is for one image, as far as its name tells."""
        return not (split_named(path.stem) or _NOT_LABELS.fullmatch(path.stem))

    def split_of(self, path: Path) -> str | None:
        """That of the innermost folder which is named after one."""
        return self.context(str(path).rpartition(os.sep)[0])[1]

    def _context(self, directory: str) -> tuple[tuple[str, ...], str | None]:
        """What a folder of images has in common with the folder of their labels, and its split."""
        names = Path(os.path.relpath(directory or ".", self.root)).parts
        splits = [split_named(name) for name in names]
        shared = (
            split or name
            for name, split in zip(names, splits, strict=True)
            if split or not _NAMED_ROLE.fullmatch(name.lower())
        )
        return tuple(shared), next(filter(None, reversed(splits)), None)

    def _list(
        self, directory: Path, ancestors: tuple[str, ...], found: dict[str, list[Path]]
    ) -> None:
        real = os.path.realpath(directory)
        if real in ancestors or len(ancestors) > DEEPEST:  # links are followed
            return
        with os.scandir(directory) as listing:
            entries = sorted((e for e in listing if e.name[0] != "."), key=lambda e: e.name)
        self._seen += len(entries)
        if self._seen > MOST_FILES:
            raise ValueError(f"{self.root} holds more than the limit of {MOST_FILES:,} files.")
        for entry in entries:
            if not entry.is_dir():
                suffix = os.path.splitext(entry.name)[1].lower()
                kind = IMAGES if suffix in SUFFIXES else suffix
                if entry.is_file() or kind == IMAGES:  # a dead link is reported later
                    found[kind].append(directory / entry.name)
            elif not _is_passed_over(entry, at_top=not ancestors):
                self._list(directory / entry.name, (*ancestors, real), found)


def _is_passed_over(entry: os.DirEntry[str], at_top: bool) -> bool:
    is_output = at_top and entry.name in ("runs", "lost+found")
    is_output |= os.path.exists(os.path.join(entry.path, OUTPUT_MARK))
    return is_output or entry.name.lower() in PASSED_OVER
