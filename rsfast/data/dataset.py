"""A data set in memory, whatever its label format: samples, splits and problems."""

import random
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rsfast.data.images import image_size


class Label(NamedTuple):
    """One box as its file gives it."""

    where: str  # file and line
    box: tuple[float, float, float, float]
    class_index: int


@dataclass(frozen=True, eq=False)
class Sample:
    image: Path
    boxes: np.ndarray  # (N, 4) x1, y1, x2, y2 in the upright image's pixels
    labels: np.ndarray  # (N,) indices into the data set's names


@dataclass(frozen=True)
class Dataset:
    root: Path
    names: tuple[str, ...]
    samples: list[Sample]
    splits: dict[str, list[Sample]] = field(default_factory=dict)  # those that the data lists
    problems: list[str] = field(default_factory=list)  # what was mended or left out

    def warn_of_problems(self) -> None:
        if problems := self.problems:
            more = [f"and {len(problems) - 20} more"] if len(problems) > 20 else []
            warnings.warn(
                "\n  ".join(["Problems in the data:", *problems[:20], *more]), stacklevel=3
            )

    def split(self, name: str | None = None) -> list[Sample]:
        """By default, what validates a model: what training holds out, or all without lists."""
        if name == "all" or (name is None and not self.splits):
            return self.samples
        name = "val" if name is None else name
        if name in self.splits:
            return self.splits[name]
        if name not in ("train", "val"):
            choices = ", ".join(dict.fromkeys(["train", "val", *self.splits, "all"]))
            raise ValueError(f"{self.root} has no split {name!r}. Its splits are {choices}.")
        return self.train_and_val()[0 if name == "train" else 1]

    def train_and_val(self) -> tuple[list[Sample], list[Sample]]:
        """The listed splits. Unlisted images stand in for a missing one, or else a seeded fifth."""
        listed = {sample for samples in self.splits.values() for sample in samples}
        unlisted = [sample for sample in self.samples if sample not in listed]
        train = self.splits.get("train", unlisted)
        val = self.splits.get("val", unlisted if "train" in self.splits else [])
        if not val and len(train) > 1:
            held_out = set(random.Random(0).sample(train, max(1, len(train) // 5)))
            train, val = (
                [s for s in train if s not in held_out],
                [s for s in train if s in held_out],
            )
        if not train or not val:
            raise ValueError(
                f"{self.root} has {len(train)} images to train on and {len(val)} to validate on. "
                "Training needs at least one of each."
            )
        return train, val


def plain_name(name: str) -> str:
    """Classes are matched by this, whatever their case, spaces or underscores."""
    return re.sub(r"[\s_-]", "", name).casefold()


def make_sample(image: Path, labels: Iterable[Label], problems: list[str]) -> Sample:
    """Order swapped corners, clip to the image, and drop empty and repeated boxes, noting each."""
    width, height = image_size(image)
    kept: dict[Sequence[float], None] = {}
    for where, (x1, y1, x2, y2), class_index in labels:
        ordered = (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))
        box = tuple(
            min(max(v, 0), most) for v, most in zip(ordered, (width, height) * 2, strict=True)
        )
        if box[0] == box[2] or box[1] == box[3]:
            problems.append(f"{where}: dropped a box with no area inside the image")
        elif (*box, class_index) in kept:
            problems.append(f"{where}: dropped a repeated box")
        else:
            kept[*box, class_index] = None
            if ordered != (x1, y1, x2, y2):
                problems.append(f"{where}: put swapped corners in order")
            if box != ordered:
                problems.append(f"{where}: clipped a box to the {width} x {height} image")
    rows = np.array(list(kept), dtype=np.float64).reshape(-1, 5)
    return Sample(image, rows[:, :4], rows[:, 4].astype(np.int64))
