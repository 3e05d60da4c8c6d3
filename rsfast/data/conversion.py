"""Writes a data set, with its boxes mended, in COCO's or YOLO's format."""

import json
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import yaml
from PIL import Image

from rsfast.bands import RGB
from rsfast.data.dataset import MAIN_SPLITS, Dataset, Sample
from rsfast.data.formats.yolo_settings import UNLISTED
from rsfast.data.images import files_for, read_header
from rsfast.data.rasters import Raster
from rsfast.files import StrPath

SIDECARS = (".msk", ".aux.xml")  # GDAL's, with a mask or a nodata value


class Copied(NamedTuple):
    sample: Sample
    name: str
    size: tuple[int, int]


def convert(dataset: Dataset, to: str, out: StrPath, split: str | None = None) -> None:
    """Into a new or empty folder, which gets copies of the images. It is filled whole or not."""
    out, writer = Path(out), {"coco": _write_coco, "yolo": _write_yolo}.get(to)
    if writer is None:
        raise ValueError(f"Data can be converted to coco or yolo, not to {to!r}.")
    dataset.refuse_errors()
    dataset.refuse_writing(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} is not an empty folder. Choose another.")
    parts = _parts(dataset, split, needs_both=to == "yolo")
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", f".{out.name}", out.parent) as hidden:
        root = Path(hidden, "data")
        copies = {
            name: list(_copied(dataset, samples, root / "images" / name))
            for name, samples in parts.items()
        }
        writer(root, copies, dataset.names)
        out.mkdir(exist_ok=True)
        dataset.set_apart(out)
        for item in sorted(root.iterdir(), key=lambda item: item.name != "images"):
            shutil.move(item, out)


def coco_annotations(sample: Sample, image_id: int) -> Iterator[dict[str, Any]]:
    rows = np.column_stack([sample.boxes, sample.labels])
    for crowd, table in enumerate((rows, sample.ignored)):
        for *box, label in table.tolist():
            yield coco_annotation(image_id, int(label), box) | {"iscrowd": crowd}


def coco_annotation(image_id: int, label: int, box: Sequence[float]) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    geometry = {"bbox": [box[0], box[1], width, height], "area": width * height}
    return {"image_id": image_id, "category_id": label + 1, **geometry}


def coco_document(
    images: Sequence[dict[str, Any]], annotations: Sequence[dict[str, Any]], names: Sequence[str]
) -> dict[str, Any]:
    """Every id counts from 1, since pycocotools takes 0 for no match."""
    categories = [{"name": name} for name in names]
    sections = {"images": images, "annotations": annotations, "categories": categories}
    return {"info": {}} | {
        section: [{"id": i, **entry} for i, entry in enumerate(entries, start=1)]
        for section, entries in sections.items()
    }


def _parts(dataset: Dataset, split: str | None, needs_both: bool) -> dict[str, list[Sample]]:
    """Each image once, under its first split."""
    if split not in (None, "all"):
        return {split if split in MAIN_SPLITS else UNLISTED: dataset.split(split)}
    splits = {name: dataset.splits.get(name, []) for name in MAIN_SPLITS}
    if (needs_both or "trainval" in dataset.splits) and len(dataset.samples) > 1:
        with suppress(ValueError):  # too few images
            splits["train"], splits["val"] = dataset.train_and_val()
    parts: dict[str, list[Sample]] = {}
    taken: set[Sample] = set()
    for name, samples in (splits | {UNLISTED: dataset.samples}).items():
        if own := [sample for sample in samples if sample not in taken]:
            parts[name] = own
            taken.update(own)
    return parts


def _copied(dataset: Dataset, samples: Sequence[Sample], folder: Path) -> Iterator[Copied]:
    """Tools disagree on EXIF and know no pairs of files, so such images are written anew."""
    folder.mkdir(parents=True)
    taken: set[str] = set()
    for index, sample in enumerate(samples):
        if sample.is_part:
            raise ValueError(f"Part of {sample.image} cannot be converted. Use --split all.")
        source, *others = files_for(sample.image, dataset.bands)
        header, stem = read_header(source), source.stem.removesuffix("_co" if others else "")
        while stem.casefold() in taken:
            stem = f"{stem}-{index}"
        taken.add(stem.casefold())
        if others or header.orientation != 1:
            name = f"{stem}.png"
            with Raster(sample.image, dataset.bands if others else RGB) as raster:
                Image.fromarray(raster.read()[..., : raster.bands]).save(folder / name)
        else:
            shutil.copyfile(source, folder / (name := stem + source.suffix))
            for ending in SIDECARS:
                if (sidecar := source.with_name(source.name + ending)).is_file():
                    shutil.copyfile(sidecar, folder / (name + ending))
        yield Copied(sample, name, header.size)


def _write_coco(root: Path, parts: dict[str, list[Copied]], names: Sequence[str]) -> None:
    (root / "annotations").mkdir()
    for part, copies in parts.items():
        images = [{"file_name": c.name, "width": c.size[0], "height": c.size[1]} for c in copies]
        boxes = [a for i, c in enumerate(copies, start=1) for a in coco_annotations(c.sample, i)]
        text = json.dumps(coco_document(images, boxes, names))
        (root / "annotations" / f"instances_{part}.json").write_text(text, encoding="utf-8")


def _write_yolo(root: Path, parts: dict[str, list[Copied]], names: Sequence[str]) -> None:
    for part, copies in parts.items():
        (folder := root / "labels" / part).mkdir(parents=True)
        for sample, name, size in copies:
            low, high = sample.boxes[:, :2] / size, sample.boxes[:, 2:] / size
            rows = np.column_stack([sample.labels, (low + high) / 2, high - low])
            text = "".join("{:.0f} {:.9f} {:.9f} {:.9f} {:.9f}\n".format(*r) for r in rows.tolist())
            (folder / name).with_suffix(".txt").write_text(text, encoding="utf-8")
    settings = {part: f"images/{part}" for part in parts} | {"names": dict(enumerate(names))}
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    (root / "data.yaml").write_text(text, encoding="utf-8")
    if lost := sum(len(c.sample.ignored) for copies in parts.values() for c in copies):
        message = f"YOLO's format has no ignored regions, so {lost:,} were left out. COCO's has."
        warnings.warn(message, stacklevel=3)
