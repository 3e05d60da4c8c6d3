"""A data set in memory, whatever its label format: samples, splits and problems."""

import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rsfast.bands import RGB, Bands
from rsfast.data.images import image_size
from rsfast.data.windows import Window, areas, shared_areas

MAIN_SPLITS = ("train", "val", "test")
# COCO's classes of size, each with the least and the largest side of a square that belongs to it.
SIZES = {"small": (0, 32), "medium": (32, 96), "large": (96, 100_000)}
OUTPUT_MARK = ".rsfast-output"
SHOWN_PROBLEMS = 10
LEAST_VISIBLE = 0.25  # the share of a cut box that must remain for it to count
LEAST_DIVIDED = 5  # boxes, in a lone image that serves both training and validation
NO_REGIONS = np.zeros((0, 5))


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    image: Path
    boxes: np.ndarray  # (N, 4) x1, y1, x2, y2 in the upright image's pixels
    labels: np.ndarray  # (N,) indices into the data set's names
    # (M, 5) box and label of each crowd or difficult object, which counts neither way
    ignored: np.ndarray = field(default_factory=lambda: NO_REGIONS)
    window: Window | None = None  # of the image, which the boxes count from; by default all
    deep: bool = False  # whether its bands have more than 8 bits
    is_part: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return image_size(self.image) if self.window is None else self.window.size

    def cropped(self, window: Window) -> "Sample":
        """A box stays if enough of it does."""
        corner, limits = np.tile(window[:2], 2), np.tile(window.size, 2)
        frame = np.array([*window[:2], *(corner[:2] + window.size)])
        kept = shared_areas(self.boxes, frame) >= LEAST_VISIBLE * areas(self.boxes)
        regions = self.ignored[shared_areas(self.ignored[:, :4], frame) > 0]
        regions[:, :4] = (regions[:, :4] - corner).clip(0, limits)
        boxes, place = (
            (self.boxes[kept] - corner).clip(0, limits),
            window.within(self.window or Window(0, 0, 0, 0)),
        )
        return Sample(self.image, boxes, self.labels[kept], regions, place, self.deep, is_part=True)

    def divided(self) -> tuple["Sample", "Sample"]:
        """Across its long side, with about a fifth of the boxes in the second part."""
        (width, height), axis = self.size, int(self.size[1] > self.size[0])
        length, centres = self.size[axis], self.boxes[:, axis::2].mean(1)
        cut = int(np.clip(np.quantile(centres, 0.8), 0.1 * length, 0.9 * length))
        if axis:
            return self.cropped(Window(0, 0, width, cut)), self.cropped(
                Window(0, cut, width, height - cut)
            )
        return self.cropped(Window(0, 0, cut, height)), self.cropped(
            Window(cut, 0, width - cut, height)
        )


@dataclass(frozen=True)
class Dataset:
    root: Path
    format: str
    names: tuple[str, ...]
    samples: list[Sample]
    splits: dict[str, list[Sample]]  # those that the data names
    problems: list[str]  # what was mended or left out
    errors: list[str]  # labels that cannot be read, or not with certainty
    bands: Bands = RGB

    def refuse_errors(self) -> None:
        if errors := self.errors:
            more = f" `rsfast data` lists {len(errors) - 1:,} more." if len(errors) > 1 else ""
            raise ValueError(f"{errors[0]}.{more}")

    def holds_images(self, folder: Path) -> bool:
        return folder.resolve() in map(Path.resolve, {s.image.parent for s in self.samples})

    def refuse_writing(self, folder: Path) -> None:
        """Results may go into the data's folder only in a new folder of their own."""
        is_data = self._contains(folder) and folder.is_dir() and not (folder / OUTPUT_MARK).exists()
        if (is_data and any(folder.iterdir())) or self.holds_images(folder):
            raise ValueError(f"{folder} is part of the data. Choose a new folder for the results.")

    def set_apart(self, folder: Path) -> None:
        """So that later scans pass over these results."""
        if self._contains(folder):
            (folder / OUTPUT_MARK).touch()

    def _contains(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.root.resolve())

    def warn_of_problems(self) -> None:
        if problems := self.problems:
            lines = ["Problems in the data:", *problems[:SHOWN_PROBLEMS]]
            if len(problems) > SHOWN_PROBLEMS:
                lines.append(f"`rsfast data` lists {len(problems) - SHOWN_PROBLEMS:,} more.")
            warnings.warn("\n  ".join(lines), stacklevel=3)

    def split(self, name: str | None = None) -> list[Sample]:
        """By default, what validates a model: what training holds out, or all without lists."""
        if name == "all" or (name is None and not self.splits):
            return self.samples
        name = "val" if name is None else name
        if self.splits.get(name):
            return self.splits[name]
        if name not in ("train", "val"):
            present = [split for split, samples in self.splits.items() if samples]
            choices = ", ".join(dict.fromkeys(["train", "val", *present, "all"]))
            raise ValueError(f"{self.root} has no split {name!r}. Its splits are {choices}.")
        return self.train_and_val()[0 if name == "train" else 1]

    def train_and_val(
        self, train_split: str | None = None, val_split: str | None = None
    ) -> tuple[list[Sample], list[Sample]]:
        """The named splits. Unlisted images stand in for a missing one, or else a seeded fifth.

        Where only one of the two is named by the caller, the other leaves out its images. A lone
        image is divided in two.
        """
        listed = {sample for samples in self.splits.values() for sample in samples}
        unlisted = [sample for sample in self.samples if sample not in listed]
        val = self.splits.get("val", unlisted if "train" in self.splits else [])
        train = self.splits.get("train", _without(self.splits.get("trainval", unlisted), val))
        if val_split is not None:
            val = self.split(val_split)
            train = _without(train, val)
        if train_split is not None:
            train = self.split(train_split)
            val = _without(val, train) if val_split is None else val
        if not val and len(train) > 1:
            held_out = random.Random(0).sample(train, max(1, len(train) // 5))
            train, val = (rest := _without(train, held_out)), _without(train, rest)
        if not val and len(train) == 1 and len(train[0].labels) >= LEAST_DIVIDED:
            train, val = ([part] for part in train[0].divided())
        if not train or not val:
            raise ValueError(
                f"{self.root} has {len(train)} images to train on and {len(val)} to validate on. "
                "Training needs at least one of each."
            )
        return train, val


def _without(samples: list[Sample], others: list[Sample]) -> list[Sample]:
    excluded = set(others)
    return [sample for sample in samples if sample not in excluded]


def box_sides(samples: Sequence[Sample]) -> np.ndarray:
    """Of a square of each box's area."""
    return np.sqrt(areas(np.concatenate([sample.boxes for sample in samples])))


def count_by_size(samples: Sequence[Sample]) -> dict[str, int]:
    sides = box_sides(samples)
    return {name: int(((a <= sides) & (sides < b)).sum()) for name, (a, b) in SIZES.items()}
