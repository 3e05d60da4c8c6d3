"""Boxes drawn on an image, and sheets of such pictures."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from rsfast.data.dataset import Dataset, Sample
from rsfast.data.images import PICTURE_SUFFIXES
from rsfast.data.rasters import Raster
from rsfast.data.windows import Window
from rsfast.files import save_image
from rsfast.framing import LONGEST_FITTED

CELL, GAP, CAPTION, COLUMNS = 480, 4, 18, 4  # of a sheet, in pixels but for the last
MOST_TEXTS = 7  # on a sheet's picture. Beyond that, each class is named once.

Mark = tuple[Sequence[float], int | None, str]  # a box, its class or None for grey, and its text


def draw_marks(image: Image.Image, marks: Iterable[Mark], widest_line: float = math.inf) -> None:
    """Later marks cover earlier ones."""
    pen, line = ImageDraw.Draw(image), max(1, round(min(max(image.size) / 500, widest_line)))
    font = ImageFont.load_default(max(10, 6 * line))
    for box, label, text in marks:
        # Golden-angle steps keep neighbouring classes' hues far apart.
        hue = "silver" if label is None else f"hsv({(50 + label * 137.5) % 360},75%,100%)"
        colour = ImageColor.getrgb(hue)
        pen.rectangle(box, outline=colour, width=line)
        if text := " ".join(text.split())[:60]:
            _, _, width, height = pen.textbbox((1, 1), text, font=font)
            x, y = max(0, min(box[0], image.width - width - 1)), max(0, box[1] - height - 1)
            pen.rectangle((x, y, x + width + 1, y + height + 1), fill=colour)
            is_dark = ImageColor.getcolor(hue, "L") < 110  # type: ignore[operator]
            pen.text((x + 1, y), text, fill="white" if is_dark else "black", font=font)


def draw_sheet(pictures: Iterable[tuple[Image.Image, Sequence[Mark], str]]) -> Image.Image:
    """Images with their marks and captions, each scaled to fill a cell."""
    cells = [(_cell(image, marks), caption) for image, marks, caption in pictures]
    rows = [cells[i : i + COLUMNS] for i in range(0, len(cells), COLUMNS)]
    heights = (max(cell.height for cell, _ in row) + CAPTION + GAP for row in rows)
    tops = list(accumulate(heights, initial=GAP))
    sheet = Image.new("RGB", (len(rows[0]) * (CELL + GAP) + GAP, tops[-1]), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(CAPTION - 5)
    for index, (cell, caption) in enumerate(cells):
        x, y = GAP + index % COLUMNS * (CELL + GAP), tops[index // COLUMNS]
        pen.text((x, y), " ".join(caption.split())[-60:], fill="black", font=font)
        sheet.paste(cell, (x, y + CAPTION))
    return sheet


def marks_of(sample: Sample, names: Sequence[str]) -> list[Mark]:
    rows = zip(sample.boxes.tolist(), sample.labels.tolist(), strict=True)
    ignored: list[Mark] = [(row[:4], None, "ignored") for row in sample.ignored.tolist()]
    return ignored + [(box, label, names[label]) for box, label in rows]


def varied(samples: Sequence[Sample], count: int) -> list[Sample]:
    """One for each class as far as they go, and others from all over the list."""
    shuffled = [samples[i] for i in np.random.default_rng(0).permutation(len(samples)).tolist()]
    firsts: dict[int, Sample] = {}
    for sample in shuffled:
        for label in set(sample.labels.tolist()):
            firsts.setdefault(label, sample)
    return list(dict.fromkeys([*firsts.values(), *shuffled[:count]]))[:count]


def excerpt(sample: Sample, longest: float, side: int = 2 * CELL) -> Sample:
    """All of it or, if a side is longer, a square around one of its boxes."""
    if max(sample.size) <= longest:
        return sample
    size = np.minimum(side, sample.size)
    centre = (
        sample.boxes[len(sample.boxes) // 2].reshape(2, 2).mean(0)
        if len(sample.boxes)
        else np.divide(sample.size, 2)
    )
    corner = (centre - size / 2).clip(0, sample.size - size).astype(int)
    return sample.cropped(Window(*corner.tolist(), *size.tolist()))


def save_labelled_sheet(dataset: Dataset, samples: Sequence[Sample], path: Path) -> None:
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"{path} must end in one of {', '.join(PICTURE_SUFFIXES)}.")
    if dataset.holds_images(path.parent):
        raise ValueError(f"{path} would be among the data's images. Choose another folder.")

    def picture(sample: Sample) -> tuple[Image.Image, list[Mark], str]:
        with Raster(sample.image, dataset.bands, window=sample.window) as raster:
            return raster.picture(), marks_of(sample, dataset.names), sample.image.name

    sheet = draw_sheet(picture(excerpt(s, LONGEST_FITTED)) for s in varied(samples, 3 * COLUMNS))
    path.parent.mkdir(parents=True, exist_ok=True)
    save_image(sheet, path)


def _cell(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    zoom = CELL / max(image.size)
    width, height = (max(1, round(side * zoom)) for side in image.size)
    cell = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
    last = {label: index for index, (_, label, _) in enumerate(marks)}
    named = range(len(marks)) if len(marks) <= MOST_TEXTS else set(last.values())
    order = sorted(range(len(marks)), key=named.__contains__)
    draw_marks(
        cell,
        (
            ([v * zoom for v in marks[i][0]], marks[i][1], marks[i][2] if i in named else "")
            for i in order
        ),
    )
    return cell
