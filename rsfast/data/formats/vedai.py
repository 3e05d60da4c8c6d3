"""VEDAI, with one label file or one for each scene. Its scenes are in colour and in infrared."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rsfast.bands import INFRARED, RGB
from rsfast.data.formats.boxes import Label, enclosing
from rsfast.data.formats.collection import Collection
from rsfast.data.formats.folder import Folder
from rsfast.data.formats.index import ImageIndex, stem_of
from rsfast.data.formats.text import LabelError, fields, first_line, lines, number
from rsfast.data.images import PAIRED

LOOKS_FOR = "annotation512.txt or annotation1024.txt, or a file of 14 numbers a line for each scene"
# The paper has no class for the seven objects of 7 and 8.
NAMES = {1: "car", 2: "truck", 4: "tractor", 5: "camping car", 9: "van", 10: "other"}
NAMES |= {11: "pickup", 23: "boat", 31: "plane", 7: "other", 8: "other"}
CORNERS = "x1 x2 x3 x4 y1 y2 y3 y4"
JOINT = f"image cx cy angle {CORNERS} class contained occluded".split()
SINGLE = f"cx cy angle class contained occluded {CORNERS}".split()

_JOINT_NAME = r"annotations?(512|1024)?\.txt"
_RESOLUTION = re.compile(r"\D+(512|1024)(?:\.\w+)?")


def label_files(folder: Folder) -> list[Path]:
    """The download has both forms, with the same content. Then the scenes' own files are read."""
    texts = folder.labels(".txt")
    single = folder.named(r"\d+\.txt", texts)
    if any(len(row := first_line(path)) == len(SINGLE) and _is_single(row) for path in single[:20]):
        return single
    joint = folder.named(_JOINT_NAME, texts)
    return [p for p in joint if _resolution([p.name]) or len(first_line(p)) == len(JOINT)]


def read(found: Collection, files: list[Path]) -> None:
    folder = found.folder
    found.declare(NAMES.values())
    sides = {_resolution(path.parts[-2:]): path for path in files}
    if len(sides) > 1:
        choices = (path if path.stem[0].isalpha() else path.parent for path in sides.values())
        raise ValueError(
            f"{folder.root} has VEDAI in two resolutions. Name {' or '.join(map(str, choices))}."
        )
    side = next(iter(sides))
    images = ImageIndex(folder, _scenes(found, side), _scene_name)
    for image in images.images[:1]:
        header = found.headers.of(image)
        if side and not isinstance(header, str) and header.size[0] in {512, 1024} - {side}:
            raise ValueError(f"{files[0]} is for {side} px images, and {image} is not one.")
    for path in files:
        with found.reading(path):
            if path.stem.isdigit():
                labels = found.parse(path, lambda line, at: parse(fields(line), at, SINGLE))
                found.add(images.find(path.name, path), path, labels)
            else:
                _read_joint(found, path, images)
    for image in images.images:  # scenes without vehicles are in neither form
        if not found.has(image):
            found.add(image, image, [])
    folds = folder.named(r"fold\d+(test)?\.txt", folder.files[".txt"])
    folds = [path for path in folds if _resolution(path.parts[-2:]) in (side, None)]
    for path in folds:
        found.read_list(path, path.stem.lower(), images.find)
    found.read_splits(images.find)
    if folds and "train" not in found.splits:
        first = folds[0].stem.lower().removesuffix("test")
        for split, fold in (("train", first), ("val", f"{first}test"), ("test", f"{first}test")):
            if fold in found.splits:
                found.splits[split] = found.splits[fold]


def parse(row: list[str], line: int, layout: list[str]) -> Iterator[Label]:
    if len(row) != len(layout):
        raise LabelError(f"expected {' '.join(layout)}, but found {len(row)} fields")
    start = layout.index("x1")
    corners = [number(field) for field in row[start : start + 8]]
    if (kind := number(row[layout.index("class")])) not in NAMES:
        raise LabelError(f"class {kind:g} is not one of {', '.join(map(str, sorted(NAMES)))}")
    yield Label(enclosing(corners[:4], corners[4:]), NAMES[int(kind)], line)


def _read_joint(found: Collection, path: Path, images: ImageIndex) -> None:
    labels: dict[Path, list[Label]] = defaultdict(list)
    missing: dict[str, int] = {}
    for at, line in lines(path):
        with found.reading(path, at):
            row = fields(line)
            [label] = parse(row, at, JOINT)
            if image := images.find(row[0], path):
                labels[image].append(label)
            else:
                missing.setdefault(row[0], at)
    for image, own in labels.items():
        found.add(image, path, own)
    found.note_missing(path, [(at, name) for name, at in missing.items()])


def _scenes(found: Collection, side: int | None) -> list[Path]:
    """One file for each scene. The default bands are the colours, if there are any."""
    images = found.folder.images
    images = [p for p in images if _resolution(p.parts[-2:-1]) in (side, None)] or images
    infrared = {p for p in images if (match := PAIRED.search(p.name)) and match[1] == "ir"}
    colours = [p for p in images if p not in infrared and _scene_name(p.name).isdigit()]
    found.bands = found.bands or (RGB if colours or not infrared else INFRARED)
    return sorted(infrared) if found.bands == INFRARED and infrared else colours


def _scene_name(name: str) -> str:
    return stem_of(name).removesuffix("_co").removesuffix("_ir")


def _is_single(row: list[str]) -> bool:
    """A YOLO pose may have 14 numbers too, but none of these are whole pixels."""
    return all(field.lstrip("-").isdigit() for field in row[3:])


def _resolution(names: list[str] | tuple[str, ...]) -> int | None:
    return next((int(m[1]) for name in names[::-1] if (m := _RESOLUTION.fullmatch(name))), None)
