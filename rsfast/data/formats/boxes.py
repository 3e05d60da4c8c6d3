"""Boxes as their files give them, and what may have to be mended."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

Box = tuple[float, float, float, float]
Size = tuple[float, float]

ROUNDING = 0.5  # pixels past the edge that go unreported


class Label(NamedTuple):
    box: Box  # x1, y1, x2, y2
    name: str
    line: int | str  # or another way to find it in its file
    ignored: bool = False


def enclosing(xs: Sequence[float], ys: Sequence[float]) -> Box:
    return min(xs), min(ys), max(xs), max(ys)


def scaled(labels: Sequence[Label], x: float, y: float) -> list[Label]:
    return [Label((b[0] * x, b[1] * y, b[2] * x, b[3] * y), *rest) for b, *rest in labels]  # type: ignore[arg-type]


def overflow(labels: Sequence[Label], size: Size) -> bool:
    """Whether a box has its centre beyond the right or the lower edge."""
    return any(b[0] + b[2] > 2 * size[0] or b[1] + b[3] > 2 * size[1] for b, *_ in labels)


def turned(labels: Sequence[Label], orientation: int, upright: Size) -> list[Label]:
    """From the stored pixels to the upright image, for the EXIF orientations that swap the axes."""

    def turn(box: Box) -> Box:
        y1, x1, y2, x2 = box
        if orientation in (6, 7):
            x1, x2 = upright[0] - x2, upright[0] - x1
        if orientation in (7, 8):
            y1, y2 = upright[1] - y2, upright[1] - y1
        return x1, y1, x2, y2

    return [label._replace(box=turn(label.box)) for label in labels]


def mended(
    labels: Sequence[Label],
    size: Size,
    number_of: Callable[[str], int],
    note: Callable[[Label, str], None],
) -> dict[tuple[float, ...], bool]:
    """Order swapped corners, clip, and drop empty and repeated boxes, noting each.

    Gives each box followed by its class's number, and whether it is to be ignored.
    """
    kept: dict[tuple[float, ...], bool] = {}
    width, height = size
    for label in labels:
        x1, y1, x2, y2 = box = label.box
        remarks, number = [], number_of(label.name)
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            ordered = enclosing((x1, x2), (y1, y2))
            x1, y1, x2, y2 = (
                min(max(v, 0), most) for v, most in zip(ordered, size * 2, strict=True)
            )
            if x1 == x2 or y1 == y2:
                note(label, "dropped a box with no area inside the image")
                continue
            if ordered != box:
                remarks.append("put swapped corners in order")
            if max(abs(a - b) for a, b in zip((x1, y1, x2, y2), ordered, strict=True)) >= ROUNDING:
                remarks.append(f"clipped a box to the {width:g} x {height:g} image")
        if (row := (x1, y1, x2, y2, number)) in kept:
            remarks = ["dropped a repeated box"]
        kept[row] = kept.get(row, True) and label.ignored
        for remark in remarks:
            note(label, remark)
    return kept
