"""Writes one set of labels in each format, as that format's own tools lay it out."""

import io
import json
from functools import cache

import numpy as np
import rasterio
from PIL import Image
from rasterio.enums import ColorInterp
from rasterio.transform import Affine

from rsfast.bands import RGB
from rsfast.data import open_dataset
from rsfast.data.rasters import Raster

SIZE = (200, 100)
# Each image's (name, x1, y1, x2, y2). VEDAI and NWPU have numbers for their own names.
SCENES = {
    "01": [("boat", 10, 20, 30, 40), ("car", 5, 6, 170, 58)],
    "02": [("car", 0, 0, 200, 100)],
    "03": [("boat", 100, 50, 120, 90)],
}


@cache
def encoded(kind, size, mode):
    Image.new(mode, size, "grey").save(content := io.BytesIO(), kind)
    return content.getvalue()


def put(path, content=None, size=SIZE, mode="RGB"):
    """A text, or else an image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        content = encoded(Image.registered_extensions()[path.suffix.lower()], size, mode)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def voc_object(name, x1, y1, x2, y2, extra=""):
    box = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
    return f"<object><name>{name}</name>{extra}<bndbox>{box}</bndbox></object>\n"


def voc_text(rows, size=SIZE, head=""):
    frame = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    objects = "".join(row if isinstance(row, str) else voc_object(*row) for row in rows)
    return f"<annotation>{head}{frame}\n{objects}</annotation>\n"


def write_voc(root, scenes=SCENES):
    for stem, rows in scenes.items():
        put(root / "JPEGImages" / f"{stem}.jpg")
        put(root / "Annotations" / f"{stem}.xml", voc_text(rows))


def write_dota(root, scenes=SCENES):
    for stem, rows in scenes.items():
        put(root / "images" / f"{stem}.png")
        lines = [f"{a} {b} {c} {b} {c} {d} {a} {d} {name} 0\n" for name, a, b, c, d in rows]
        put(
            root / "labelTxt" / f"{stem}.txt", "imagesource:GoogleEarth\ngsd:0.1\n" + "".join(lines)
        )


def vedai_fields(name, x1, y1, x2, y2):
    return f"{x1} {x2} {x2} {x1} {y1} {y1} {y2} {y2}", f"{23 if name == 'boat' else 1} 1 0"


def write_vedai(root, scenes=SCENES, joint=False):
    lines = []
    for stem, rows in scenes.items():
        put(root / "Vehicules" / f"{stem:0>8}_co.png")
        put(root / "Vehicules" / f"{stem:0>8}_ir.png", mode="L")
        own = [vedai_fields(*row) for row in rows]
        lines += [f"{stem:0>8} 1.5 2.5 0.3 {corners} {kind}\n" for corners, kind in own]
        if not joint:
            text = "".join(f"1.5 2.5 0.3 {kind} {corners}\n" for corners, kind in own)
            put(root / "Annotations" / f"{stem:0>8}.txt", text)
    if joint:
        put(root / "annotation.txt", "".join(lines))


def coco_document(scenes=SCENES):
    ids, rows = {"boat": 7, "car": 0}, [(i, r) for i, rs in enumerate(scenes.values()) for r in rs]
    return {
        "images": [
            {"id": i, "file_name": f"{stem}.jpg", "width": SIZE[0], "height": SIZE[1]}
            for i, stem in enumerate(scenes)
        ],
        "annotations": [
            {"id": n, "image_id": i, "category_id": ids[name], "bbox": [a, b, c - a, d - b]}
            for n, (i, (name, a, b, c, d)) in enumerate(rows)
        ],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
    }


def write_coco(root, scenes=SCENES, document=None):
    for stem in scenes:
        put(root / "images" / f"{stem}.jpg")
    return put(root / "labels.json", json.dumps(document or coco_document(scenes), indent=1))


def yolo_text(rows):
    width, height = SIZE
    return "".join(
        f"{int(name == 'car')} {(a + c) / 2 / width} {(b + d) / 2 / height} "
        f"{(c - a) / width} {(d - b) / height}\n"
        for name, a, b, c, d in rows
    )


def write_yolo(root, scenes=SCENES, settings=False):
    for stem, rows in scenes.items():
        put(root / "images" / f"{stem}.jpg")
        put(root / "labels" / f"{stem}.txt", yolo_text(rows))
    if settings:
        put(root / "data.yaml", "train: images\nnames:\n  0: boat\n  1: car\n")
    else:
        put(root / "classes.txt", "boat\ncar\n")


WRITERS = {
    "voc": write_voc,
    "dota": write_dota,
    "vedai": write_vedai,
    "vedai, joint": lambda *arguments: write_vedai(*arguments, joint=True),
    "coco": write_coco,
    "yolo": write_yolo,
    "yolo, with settings": lambda *arguments: write_yolo(*arguments, settings=True),
}


def stem(sample):
    return sample.image.stem.removesuffix("_co").removesuffix("_ir")[-2:]


def contents(data, **options):
    """As SCENES has them."""
    dataset = data if hasattr(data, "samples") else open_dataset(data, **options)
    return {
        stem(s): [
            (dataset.names[label], *box)
            for label, box in zip(s.labels, s.boxes.round(4).tolist(), strict=True)
        ]
        for s in dataset.samples
    }


def splits(dataset):
    return {name: [stem(s) for s in samples] for name, samples in dataset.splits.items()}


def pixels_of(source, bands=RGB, *rest):
    with Raster(source, bands, *rest) as raster:
        return raster.read()[..., : raster.bands]


UTM = {"crs": "EPSG:32633", "transform": Affine(0.5, 0, 400_000, 0, -0.5, 5_000_000)}


def write_raster(path, pixels, *, tags=None, mask=None, descriptions=(), **options):
    """From (H, W, bands), by default as a GeoTIFF in UTM."""
    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    shape = dict(zip(("count", "height", "width"), planes.shape, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"driver": "GTiff", **UTM, **options}
    with rasterio.open(path, "w", dtype=planes.dtype, **shape, **options) as file:
        if tags:
            file.colorinterp = [ColorInterp[name] for name in tags.split()]
        file.write(planes)
        if descriptions:
            file.descriptions = descriptions
        if mask is not None:
            file.write_mask(mask)
    return path
