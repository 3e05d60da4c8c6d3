"""Finds the image that a label file or a line of a list is about."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from rsfast.data.formats.folder import Folder
from rsfast.data.formats.text import LabelError
from rsfast.data.images import SUFFIXES

Groups = dict[tuple[object, str], list[Path]]

_SUFFIXES = {*SUFFIXES, ".txt", ".xml"}


def stem_of(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in _SUFFIXES else name


class ImageIndex:
    def __init__(
        self, folder: Folder, images: Iterable[Path], stem: Callable[[str], str] = stem_of
    ) -> None:
        self.folder, self.images, self.stem = folder, list(images), stem
        self.by_name = self._grouped(lambda _: None)

    def find(self, reference: str, source: Path, split: str | None = None) -> Path | None:
        """`reference` is a name or a path, with or without a suffix, that stands in `source`."""
        *folders, name = reference.replace("\\", "/").split("/")
        key, split = self._key(name), split or self.folder.split_of(source)
        found = self.by_name.get((None, key), [])
        if len(found) > 1:
            context = self.folder.context(os.path.dirname(source))[0]
            by_folder = self.by_folder.get((folders[-1], key)) if folders else None
            found = by_folder or self.by_context.get((context, key)) or found
        if split is not None:  # train/1.txt is not about val/1.jpg
            found = [p for p in found if _agree(self.folder.split_of(p), split)] or (
                [] if self.folder.split_of(source) else found
            )
        if len(found) < 2:
            return found[0] if found else None
        tail = "/" + "/".join([*(f for f in folders[-4:] if f.strip(".")), name])
        for fits in (
            lambda path: f"/{path}".endswith(tail),
            lambda path: path.name == name,
            lambda path: self.stem(path.name) == self.stem(name),
            lambda path: path.parent == source.parent,
            lambda path: self.folder.split_of(path) == split,
        ):
            if len(found) > 1:
                found = list(filter(fits, found)) or found
        if len(found) > 1:
            raise LabelError(f"{found[0]} and {found[1]} share a name. Remove one of them")
        return found[0]

    @cached_property
    def by_folder(self) -> Groups:
        return self._grouped(lambda path: path.parent.name)

    @cached_property
    def by_context(self) -> Groups:
        return self._grouped(lambda path: self.folder.context(os.path.dirname(path))[0])

    def _grouped(self, trait: Callable[[Path], object]) -> Groups:
        groups = defaultdict(list)
        for image in self.images:
            groups[trait(image), self._key(image.name)].append(image)
        return groups

    def _key(self, name: str) -> str:
        stem = self.stem(name)
        return stem.lstrip("0") if stem.isdigit() else stem  # a spreadsheet drops leading zeros


def _agree(own: str | None, wanted: str) -> bool:
    return own is None or own in wanted or wanted in own  # trainval has both
