"""NWPU VHR-10's layout, with optional split lists."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from rsfast.data.dataset import Dataset, Label, Sample, make_sample
from rsfast.data.images import SUFFIXES, list_files
from rsfast.files import StrPath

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
SPLITS = ("train", "val", "test")
LARGEST_TEXT_FILE = 64 << 20  # bytes; about two million boxes

_NUMBER = r"([-+]?\d{1,9}(?:\.\d*)?)"
_COMMA = r"(?:\s*[,;]\s*|\s+)"  # or what a spreadsheet makes of one
_CORNER = rf"\(\s*{_NUMBER}{_COMMA}{_NUMBER}\s*\){_COMMA}"
# Some of the published files have several boxes on one line.
_BOX = re.compile(rf"{_CORNER}{_CORNER}(\d{{1,9}})(?:[\s,;]+|$|(?=\())")


def read_nwpu(root: StrPath) -> Dataset:
    """Read the labels and the images' sizes. Nothing is written into the folder."""
    root = Path(root)
    if not root.is_dir():
        raise FileNotFoundError(f"There is no data folder {root}.")
    if not ((root / POSITIVES).is_dir() and (root / LABELS).is_dir()):
        raise ValueError(
            f"{root} is not in NWPU VHR-10's layout, which has the folders '{POSITIVES}' and "
            f"'{LABELS}'."
        )
    problems: list[str] = []
    images = _by_stem(root / POSITIVES, SUFFIXES)
    label_files = _by_stem(root / LABELS, (".txt",))
    for stem in sorted(images.keys() ^ label_files.keys()):
        path, other = (
            (images[stem], "label file") if stem in images else (label_files[stem], "image")
        )
        problems.append(f"{path}: left out, since it has no {other}")
    positives = {
        stem: make_sample(image, parse_labels(label_files[stem]), problems)
        for stem, image in images.items()
        if stem in label_files
    }
    if not positives:
        raise ValueError(f"No image in {root / POSITIVES} has a label file in {root / LABELS}.")
    # Backgrounds are numbered from 001 as well, so their names say nothing about labels.
    backgrounds = _by_stem(root / NEGATIVES, SUFFIXES) if (root / NEGATIVES).is_dir() else {}
    negatives = {stem: make_sample(image, [], problems) for stem, image in backgrounds.items()}
    splits = _read_splits(root, positives, negatives, problems)
    return Dataset(root, NAMES, [*positives.values(), *negatives.values()], splits, problems)


def parse_labels(path: Path) -> Iterator[Label]:
    for where, line in _lines(path):
        position = 0
        while position < len(line):
            match = _BOX.match(line, position)
            if match is None:
                found = line[position : position + 60]
                raise ValueError(f"{where}: expected (x1,y1),(x2,y2),class, but found {found!r}.")
            x1, y1, x2, y2, number = map(float, match.groups())
            if not 1 <= number <= len(NAMES):
                raise ValueError(f"{where}: class {number:.0f} is not one of 1 to {len(NAMES)}.")
            yield Label(where, (x1, y1, x2, y2), int(number) - 1)
            position = match.end()


def _read_splits(
    root: Path, positives: dict[str, Sample], negatives: dict[str, Sample], problems: list[str]
) -> dict[str, list[Sample]]:
    """A list has an image's name on each line; a background's starts with its folder."""
    splits: dict[str, list[Sample]] = {}
    seen: dict[Sample, str] = {}
    for path in list_files(root, (".txt",)):
        if (name := path.stem.lower()) not in SPLITS:
            continue
        members: dict[Sample, None] = {}
        for where, line in _lines(path):
            entry = PureWindowsPath(line)  # takes either kind of slash
            among = negatives if entry.parent.name == NEGATIVES else positives
            sample = among.get(entry.name) or among.get(entry.stem)
            if sample is None:
                raise ValueError(f"{where}: there is no labelled image {line[:60]!r}.")
            if (other := seen.setdefault(sample, name)) != name:
                problems.append(f"{where}: {line} is in the {other} list too")
            members[sample] = None
        if not members:
            raise ValueError(f"{path} lists no images.")
        splits[name] = list(members)
    if "train" in splits and not any(sample in seen for sample in negatives.values()):
        splits["train"] += negatives.values()
    return splits


def _by_stem(folder: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in list_files(folder, suffixes):
        if (twin := found.setdefault(path.stem, path)) != path:
            raise ValueError(f"{twin} and {path.name} share a name. Remove one of them.")
    return found


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, with its file and number."""
    if path.stat().st_size > LARGEST_TEXT_FILE:
        raise ValueError(f"{path} is larger than the limit of {LARGEST_TEXT_FILE >> 20} MB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.strip().strip(",;\t "):
            yield f"{path}, line {number}", line
