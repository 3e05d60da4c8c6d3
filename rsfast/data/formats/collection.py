"""Gathers what a format's reader finds into a Dataset, and notes every problem on the way."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from rsfast.bands import ALL, RGB, Bands, numbered
from rsfast.data.dataset import MAIN_SPLITS, NO_REGIONS, Dataset, Sample
from rsfast.data.formats.boxes import Label, Size, mended, overflow, scaled, turned
from rsfast.data.formats.folder import Folder, split_named
from rsfast.data.formats.headers import Headers
from rsfast.data.formats.text import LabelError, lines, place
from rsfast.data.images import Header, files_for
from rsfast.data.windows import Window
from rsfast.names import plain_name

MOST_BOXES, MOST_CLASSES = 200_000, 10_000  # in an image, and in all
FRACTIONS = (1, 1)  # the frame of labels that are relative to their image's size

Finder = Callable[[str, Path, str], Path | None]  # as ImageIndex.find


class Labelled(NamedTuple):
    image: Path
    source: Path
    labels: Sequence[Label]


class Collection:
    def __init__(self, folder: Folder, bands: Bands | None, headers: Headers) -> None:
        self.folder, self.bands, self.headers = folder, bands, headers
        self.problems: list[str] = []
        self.errors: list[str] = []
        self.names: list[str] = []
        self.order: Callable[[str], Any] | None = plain_name  # of the classes; None is as declared
        self.splits: dict[str, dict[Path, str]] = {}  # each image, with where it is listed
        self._numbers: dict[str, int] = {}  # by spelling
        self._plain: dict[str, int] = {}
        self._sources: dict[Path, tuple[Path, int]] = {}
        self._rows: dict[Path, np.ndarray] = {}  # (N, 6) box, class and whether it is ignored
        self._headers: dict[Path, Header] = {}
        self._doubtful: dict[tuple[Size, Size], list[Labelled]] = defaultdict(list)

    def note(self, path: Path, line: int | str | None, problem: str) -> None:
        self.problems.append(f"{place(path, line)}: {problem}")

    @contextmanager
    def reading(self, path: Path, line: int | None = None) -> Iterator[None]:
        """An error ends the block and is noted, so that one scan shows them all."""
        try:
            yield
        except LabelError as error:
            self.fail(path, line, error)

    def fail(self, path: Path, line: int | str | None, error: LabelError) -> None:
        self.errors.append(f"{place(path, error.line or line)}: {error}")

    def parse(self, path: Path, parser: Callable[[str, int], Iterable[Label]]) -> list[Label]:
        """A text file, line by line."""
        labels: list[Label] = []
        for number, line in lines(path):
            with self.reading(path, number):
                labels += islice(parser(line, number), MOST_BOXES + 1)
            check_count(len(labels))
        return labels

    def declare(self, names: Iterable[str]) -> None:
        self.order = None
        for name in names:
            self.number_of(name)

    def name_by_numbers(self) -> None:
        """Classes that have only numbers keep their order, and their gaps."""
        count = max(map(int, self.names), default=-1) + 1
        self.declare(map(str, range(count)))
        self.order = int

    def number_of(self, name: str) -> int:
        if (number := self._numbers.get(name)) is None:
            number = self._numbers[name] = self._plain.setdefault(plain_name(name), len(self.names))
            if number < len(self.names):
                self.note(self.folder.root, None, f"took {name!r} for {self.names[number]!r}")
            elif number == MOST_CLASSES:
                raise ValueError(f"{self.folder.root} has over the limit of {number:,} classes.")
            else:
                self.names.append(name)
        return number

    def add(
        self, image: Path | None, source: Path, labels: Sequence[Label], frame: Size | None = None
    ) -> None:
        """`frame` is the image's size according to `source`, the label file."""
        check_count(len(labels))
        if image is None:
            self.note(source, None, "left out, since it has no image")
            known = frame if frame and min(frame) > 1 else (math.inf, math.inf)
            self._mended(source, labels, known, lambda name: hash(plain_name(name)))
            return
        content = hash(frozenset((label.box, label.name) for label in labels))
        if image in self._sources:
            other, same = self._sources[image]
            if same != content:
                raise LabelError(
                    f"{other} has other labels for {image.name}. "
                    "Name the label folder or file to use"
                )
            return
        self._sources[image] = source, content
        headers = [self.headers.of(path) for path in files_for(image, self.bands or RGB)]
        if cause := next((found for found in headers if isinstance(found, str)), None):
            self.problems.append(f"{cause}. It is left out")
            return
        header = cast(Header, headers[0])
        self._headers[image] = header
        size = header.size
        if frame is FRACTIONS:
            labels = scaled(labels, *size)
        elif frame and frame != size and labels:
            if header.orientation > 4 and frame == size[::-1] and not overflow(labels, frame):
                labels = turned(labels, header.orientation, size)
                self.note(source, None, "turned its boxes upright, as EXIF turns the image")
            elif _is_resized(frame, size):
                self._doubtful[frame, size].append(Labelled(image, source, labels))
            else:
                self.note(source, None, f"{_disagreement(image, frame, size)}, which is used")
        if (frame, size) not in self._doubtful or not labels:
            self._store(Labelled(image, source, labels), size)
        else:
            self._rows[image] = NO_REGIONS  # which holds its place

    def has(self, image: Path) -> bool:
        return image in self._sources

    def assign(self, image: Path, split: str | None, where: str = "") -> None:
        if split is not None:
            self.splits.setdefault(split, {}).setdefault(image, where or str(image))

    def read_list(self, path: Path, split: str, find: Finder) -> None:
        """A text file with an image on each line."""
        self.splits.setdefault(split, {})
        unknown = []
        with self.reading(path):
            for number, line in lines(path):
                with self.reading(path, number):
                    if (image := find(line.strip('"'), path, split)) in self._sources:
                        self.assign(image, split, place(path, number))
                    else:
                        unknown.append((number, line))
        if not (unknown or self.splits[split]):
            self.note(path, None, "lists no images")
        self.note_missing(path, unknown)

    def note_missing(self, path: Path, entries: Sequence[tuple[int | None, str]]) -> None:
        """As one problem, since a download may come in parts."""
        if entries:
            more = f", nor {len(entries) - 1:,} more that it names" if len(entries) > 1 else ""
            line, name = entries[0]
            self.note(path, line, f"there is no labelled image {name[:80]!r}{more}")

    def read_splits(self, find: Finder) -> None:
        """From lists such as train.txt, or else from the folders' names."""
        sources = {source for source, _ in self._sources.values()}
        texts = [path for path in self.folder.files[".txt"] if path not in sources]
        lists = [(path, split) for path in texts if (split := split_named(path.stem))]
        main = [(path, split) for path, split in lists if path.parent.name == "Main"]
        for path, split in main or lists:  # VOC has lists for other tasks beside those in Main
            self.read_list(path, split, find)
        if not lists:
            for image, (source, _) in self._sources.items():
                self.assign(image, self.folder.split_of(image) or self.folder.split_of(source))

    def note_unlabelled(self, images: Iterable[Path]) -> None:
        """One by one, or as one problem for a folder in which none has labels."""
        by_folder = defaultdict(list)
        for image in images:
            if image not in self._sources:
                by_folder[image.parent].append(image)
        used = {image.parent for image in self._sources} if by_folder else set()
        for directory, left in by_folder.items():
            if directory in used:
                for image in left:
                    self.note(image, None, "left out, since it has no label file")
            elif self.folder.chosen is None and len(left) > 1:
                self.note(directory, None, f"left out {len(left):,} images, since none has labels")

    def dataset(self, format_name: str) -> Dataset:
        self._settle_doubts()
        order = list(range(len(self.names)))
        if key := self.order:
            order.sort(key=lambda number: key(self.names[number]))
        renumbered = np.argsort(order)
        samples = {
            image: _sample(image, self._headers[image], rows, renumbered)
            for image, rows in self._rows.items()
        }
        self._note_overlaps()
        if "train" in self.splits and "val" in self.splits:
            self.splits.setdefault("trainval", self.splits["train"] | self.splits["val"])
        splits = {
            name: [samples[image] for image in images if image in samples]
            for name, images in self.splits.items()
        }
        names, root = tuple(self.names[number] for number in order), self.folder.root
        found = (list(samples.values()), splits, self.problems, self.errors)
        return Dataset(root, format_name, names, *found, self._bands())

    def _bands(self) -> Bands:
        if self.bands != ALL or not self._headers:
            return self.bands or RGB
        counts = {header.bands: image for image, header in self._headers.items()}
        if len(counts) > 1:
            cause = " and ".join(
                f"{image} has {count}" for count, image in islice(counts.items(), 2)
            )
            raise ValueError(f"The images differ in their bands: {cause}. List those to use.")
        return numbered(range(1, next(iter(counts)) + 1))

    def _mended(
        self, source: Path, labels: Sequence[Label], size: Size, number_of: Callable[[str], int]
    ) -> dict[tuple[float, ...], bool]:
        def note(label: Label, problem: str) -> None:
            self.note(source, label.line, problem)

        return mended(labels, size, number_of, note)

    def _store(self, labelled: Labelled, size: Size) -> None:
        kept = self._mended(labelled.source, labelled.labels, size, self.number_of)
        rows = [(*row, ignored) for row, ignored in kept.items()]
        self._rows[labelled.image] = np.array(rows, np.float64).reshape(-1, 6)

    def _settle_doubts(self) -> None:
        """Either the images were resized, or the files are wrong. The boxes may show which."""
        for (frame, size), members in self._doubtful.items():
            labels = [label for member in members for label in member.labels]
            resized, mistaken = overflow(labels, size), overflow(labels, frame)
            for image, source, own in members:
                problem = _disagreement(image, frame, size)
                if resized == mistaken:
                    self.errors.append(
                        f"{source}: {problem}, and its boxes may be for either. Correct the size, "
                        "and the boxes too if the image was resized"
                    )
                elif resized:
                    own = scaled(own, size[0] / frame[0], size[1] / frame[1])
                    self.note(source, None, f"{problem}, so its boxes were scaled")
                else:
                    self.note(source, None, f"{problem}, which is used")
                self._store(Labelled(image, source, own), size)

    def _note_overlaps(self) -> None:
        for first, second in combinations([s for s in MAIN_SPLITS if s in self.splits], 2):
            shared = [item for item in self.splits[second].items() if item[0] in self.splits[first]]
            if shared and (first == "train" or self.splits[first] != self.splits[second]):
                more = f", as are {len(shared) - 1:,} more" if len(shared) > 1 else ""
                image, where = shared[0]
                self.problems.append(f"{where}: {image.name} is in the {first} list too{more}")


def check_count(boxes: int) -> None:
    if boxes > MOST_BOXES:
        raise LabelError(f"has more than the limit of {MOST_BOXES:,} boxes for one image")


def _is_resized(frame: Size, size: Size) -> bool:
    """Whether one is a scaled copy of the other."""
    x, y = frame[0] / size[0], frame[1] / size[1]
    return min(x, y) > 0 and abs(x - 1) > 0.02 and abs(x / y - 1) < 0.02


def _disagreement(image: Path, frame: Size, size: Size) -> str:
    return (
        f"gives a size of {frame[0]:g} x {frame[1]:g}, but {image.name} has {size[0]} x {size[1]}"
    )


def _sample(image: Path, header: Header, rows: np.ndarray, renumbered: np.ndarray) -> Sample:
    labels, facts = (
        renumbered[rows[:, 4].astype(np.int64)],
        (Window(0, 0, *header.size), header.deep),
    )
    if not (ignored := rows[:, 5] > 0).any():
        return Sample(image, rows[:, :4], labels, NO_REGIONS, *facts)
    regions = np.column_stack([rows[ignored, :4], labels[ignored]])
    return Sample(image, rows[~ignored, :4], labels[~ignored], regions, *facts)
