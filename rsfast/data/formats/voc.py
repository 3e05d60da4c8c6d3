"""Pascal VOC, as DIOR and LabelImg write it. An oriented box becomes the one that encloses it."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lxml import etree

from rsfast.data.formats.boxes import Box, Label, Size, enclosing
from rsfast.data.formats.collection import Collection, check_count
from rsfast.data.formats.folder import Folder
from rsfast.data.formats.index import ImageIndex, stem_of
from rsfast.data.formats.text import LabelError, number, read_bytes

LOOKS_FOR = "XML files whose root is <annotation>"
DEEPEST = 256  # elements inside one another: libxml2's own limit
SAMPLED = 50  # files, to tell the format by
CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
TRUTH = {"": False, "0": False, "false": False, "no": False, "none": False, "unspecified": False}
TRUTH |= {"1": True, "2": True, "true": True, "yes": True}

# XML allows nothing before its declaration, so blank lines are moved behind it.
_LEADING = re.compile(rb"(?:\xef\xbb\xbf)?(\s+)(<\?xml[^>]*>)")
_ROOT = re.compile(rb"(?i)<annotation[\s/>]")


def label_files(folder: Folder) -> list[Path]:
    files = [path for path in folder.labels(".xml") if not path.name.endswith(".aux.xml")]
    # DIOR has each image's boxes in both forms.
    files = [p for p in files if "oriented bounding boxes" not in str(p).lower()] or files
    return files if any(map(_may_be_annotation, files[:: len(files) // SAMPLED + 1])) else []


def read(found: Collection, files: list[Path]) -> None:
    images = ImageIndex(found.folder, found.folder.images)
    parser = etree.XMLParser(
        resolve_entities=False, remove_blank_text=True, remove_comments=True, remove_pis=True
    )
    for path in files:
        with found.reading(path):
            root = _root(path, parser)
            if root.tag != "annotation":  # such as an image's metadata
                continue
            objects, facts, labels = list(root.iterchildren("object")), _children(root), []
            check_count(len(objects))
            for element in objects:
                try:
                    labels.append(_label(element))
                except LabelError as error:
                    found.fail(path, element.sourceline, error)
            if "objects" in facts:
                raise LabelError("expected each <object> directly inside <annotation>")
            found.add(_image(images, path, _text(facts, "filename")), path, labels, _frame(facts))
    found.note_unlabelled(images.images)
    found.read_splits(images.find)


def _root(path: Path, parser: Any) -> Any:
    content = read_bytes(path)
    if leading := _LEADING.match(content):
        content = leading[2] + leading[1] + content[leading.end() :]
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        cause = error.msg.rpartition(", line")[0] or error.msg
        if "depth" in cause:
            cause = f"it nests elements deeper than the limit of {DEEPEST}"
        raise LabelError(f"is not sound XML ({' '.join(cause.split())})", error.lineno) from None
    if (declared := root.getroottree().docinfo.internalDTD) is not None and declared.entities():
        raise LabelError("declares an entity, which a label file may not", 1)
    if root.tag != "annotation":  # it may have a namespace, or capitals
        for element in root.iter("*"):
            element.tag = element.tag.rpartition("}")[2].rpartition(":")[2].lower()
    return root


def _may_be_annotation(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_ROOT.search(file.read(4096).replace(b"\0", b"")))


def _children(element: Any) -> dict[str, Any]:
    return {child.tag: child for child in element}


def _text(children: dict[str, Any], tag: str) -> str:
    return (children[tag].text or "").strip() if tag in children else ""


def _numbers(element: Any, *tags: str) -> list[float]:
    texts = {child.tag: child.text for child in element}
    try:
        return [number(texts[tag] or "") for tag in tags]
    except KeyError as error:
        raise LabelError(f"an object has no <{error.args[0]}>") from None


def _label(element: Any) -> Label:
    parts = _children(element)
    if not (name := _text(parts, "name")):
        raise LabelError("an object has no <name>")
    if (difficult := TRUTH.get(flag := _text(parts, "difficult").lower())) is None:
        raise LabelError(f"<difficult> must be 0 or 1, not {flag[:40]!r}")
    if len(parts) < len(element) and len(element.findall("bndbox")) > 1:
        raise LabelError("an object has two boxes")
    return Label(_box(parts), name, element.sourceline, difficult)


def _box(parts: dict[str, Any]) -> Box:
    if "bndbox" in parts:
        x1, y1, x2, y2 = _numbers(parts["bndbox"], "xmin", "ymin", "xmax", "ymax")
        return x1, y1, x2, y2
    if (turned := parts.get("robndbox")) is None:
        raise LabelError("an object has no <bndbox>")
    if turned.find("cx") is None:  # DIOR's
        return enclosing(*(_numbers(turned, *(f"{axis}_{c}" for c in CORNERS)) for axis in "xy"))
    x, y, width, height, angle = _numbers(turned, "cx", "cy", "w", "h", "angle")
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))  # roLabelImg's, in radians
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - across, y - down, x + across, y + down


def _frame(facts: dict[str, Any]) -> Size | None:
    with suppress(KeyError, LabelError):
        width, height = _numbers(facts["size"], "width", "height")
        return width, height
    return None


def _image(images: ImageIndex, path: Path, filename: str) -> Path | None:
    """By the label file's own name first: <filename> goes stale when files are renamed."""
    if stem_of(filename) == stem_of(path.name):  # then it may tell two suffixes apart
        return images.find(filename, path)
    return images.find(path.name, path) or (images.find(filename, path) if filename else None)
