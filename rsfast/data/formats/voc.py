"""Pascal VOC, as DIOR and LabelImg write it. An oriented box becomes the one that encloses it."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.parsers import expat

from rsfast.data.formats.boxes import Box, Label, Size, enclosing
from rsfast.data.formats.collection import Collection, check_count
from rsfast.data.formats.folder import Folder
from rsfast.data.formats.index import ImageIndex, stem_of
from rsfast.data.formats.text import LabelError, check_size, number

LOOKS_FOR = "XML files whose root is <annotation>"
DEEPEST, SAMPLED = 32, 50  # elements inside one another; files to tell the format by
CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
TRUTH = {"": False, "0": False, "false": False, "1": True, "2": True, "true": True}
TRUTH |= {"unspecified": False, "none": False, "no": False, "yes": True}

_LEADING = re.compile(rb"(?:\xef\xbb\xbf)?\s*")

Element = dict[str, str]  # the text of what it holds, by paths such as "bndbox/xmin"


class Annotation(NamedTuple):
    image: Element
    objects: list[tuple[int, Element]]  # each with its line


class _Foreign(Exception):
    """The root is not <annotation>."""


def label_files(folder: Folder) -> list[Path]:
    files = [path for path in folder.labels(".xml") if not path.name.endswith(".aux.xml")]
    # DIOR has each image's boxes in both forms.
    files = [p for p in files if p.parent.name.lower() != "oriented bounding boxes"] or files
    return files if any(map(_may_be_annotation, files[:: len(files) // SAMPLED + 1])) else []


def read(found: Collection, files: list[Path]) -> None:
    images = ImageIndex(found.folder, found.folder.images)
    for path in files:
        with found.reading(path), suppress(_Foreign):
            facts, objects = parse(path)
            labels = []
            for line, element in objects:
                try:
                    labels.append(_label(element, line))
                except LabelError as error:
                    found.fail(path, line, error)
            found.add(_image(images, path, facts.get("filename")), path, labels, _frame(facts))
    found.note_unlabelled(images.images)
    found.read_splits(images.find)


def parse(path: Path) -> Annotation:
    check_size(path)
    content = path.read_bytes()
    start = _LEADING.match(content).end()  # type: ignore[union-attr]
    skipped = content.count(b"\n", 0, start)  # XML allows nothing before its declaration
    parser, annotation = expat.ParserCreate(), Annotation({}, [])
    text: list[str] = []
    opened: list[tuple[Element, str]] = []  # where each element's text goes, and its path there

    def begin(tag: str, _: object) -> None:
        text.clear()
        if len(opened) > 1:
            element, outer = opened[-1]
            opened.append((element, f"{outer}{tag}/"))
            if len(opened) > DEEPEST:
                raise LabelError(f"nests elements deeper than the limit of {DEEPEST}", line())
        elif not opened:
            if tag.lower() != "annotation":
                raise _Foreign
            opened.append((annotation.image, ""))
        elif tag.lower() == "object":
            annotation.objects.append((line(), element := {}))
            check_count(len(annotation.objects))
            opened.append((element, ""))
        else:
            opened.append((annotation.image, f"{tag}/"))

    def end(_: str) -> None:
        element, key = opened.pop()
        if key and (key := key[:-1].lower()) in element and key == "bndbox":
            raise LabelError("an object has two boxes", line())
        element[key] = "".join(text).strip()
        text.clear()

    def line() -> int:
        return parser.CurrentLineNumber + skipped

    def refuse(*_: object) -> None:
        raise LabelError("declares an entity, which a label file may not", line())

    parser.buffer_text, parser.CharacterDataHandler = True, text.append
    parser.StartElementHandler, parser.EndElementHandler = begin, end
    parser.EntityDeclHandler = refuse
    try:
        parser.Parse(content[start:], True)
    except LabelError:
        raise
    except (expat.ExpatError, ValueError, LookupError) as error:  # the last two for an encoding
        cause = str(error).partition(": line")[0]
        raise LabelError(f"is not sound XML in UTF-8 ({cause})", line()) from None
    finally:  # the handlers and the parser hold one another
        parser.StartElementHandler = parser.EndElementHandler = parser.EntityDeclHandler = None
    return annotation


def _may_be_annotation(path: Path) -> bool:
    try:
        parse(path)
    except _Foreign:
        return False
    except LabelError:
        with path.open("rb") as file:
            return b"<annotation" in file.read(4096)
    return True


def _label(element: Element, line: int) -> Label:
    if not (name := element.get("name")):
        raise LabelError("an object has no <name>")
    if (difficult := TRUTH.get(element.get("difficult", "").lower())) is None:
        raise LabelError(f"<difficult> must be 0 or 1, not {element['difficult'][:40]!r}")
    try:
        return Label(_box(element), name, line, difficult)
    except KeyError as error:
        raise LabelError(f"an object has no <{error.args[0].rpartition('/')[2]}>") from None


def _box(element: Element) -> Box:
    if "bndbox" in element:
        x1, y1 = number(element["bndbox/xmin"]), number(element["bndbox/ymin"])
        return x1, y1, number(element["bndbox/xmax"]), number(element["bndbox/ymax"])
    if "robndbox" not in element:
        raise KeyError("bndbox")
    if "robndbox/cx" not in element:  # DIOR's
        xs, ys = ([number(element[f"robndbox/{a}_{c}"]) for c in CORNERS] for a in "xy")
        return enclosing(xs, ys)
    x, y, w, h, angle = (number(element[f"robndbox/{k}"]) for k in ("cx", "cy", "w", "h", "angle"))
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))  # roLabelImg's, in radians
    across, down = (w * cos + h * sin) / 2, (w * sin + h * cos) / 2
    return x - across, y - down, x + across, y + down


def _frame(facts: Element) -> Size | None:
    with suppress(KeyError, LabelError):
        return number(facts["size/width"]), number(facts["size/height"])
    return None


def _image(images: ImageIndex, path: Path, filename: str | None) -> Path | None:
    """By the label file's own name first: <filename> goes stale when files are renamed."""
    if filename and stem_of(filename) == stem_of(path.name):  # it may tell two suffixes apart
        return images.find(filename, path)
    return images.find(path.name, path) or (images.find(filename, path) if filename else None)
