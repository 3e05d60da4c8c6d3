"""Layers of polygons over georeferenced images. Each becomes the box around it in pixels.

A file that has an image's name is for that image. Any other is for every image that it reaches.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rsfast.data.dataset import LEAST_VISIBLE
from rsfast.data.formats.boxes import Label
from rsfast.data.formats.collection import Collection
from rsfast.data.formats.folder import Folder, split_named
from rsfast.data.formats.index import ImageIndex
from rsfast.data.formats.text import LabelError
from rsfast.data.images import image_size
from rsfast.data.windows import areas, shared_areas

if TYPE_CHECKING:
    from rsfast.data.formats.layer_files import Layer

LOOKS_FOR = "GeoJSON or GeoPackage files of polygons"
SUFFIXES = (".geojson", ".gpkg")


def label_files(folder: Folder) -> list[Path]:
    if folder.chosen is not None and folder.chosen.suffix.lower() in (".tif", ".tiff", ".jp2"):
        return [
            p for suffix in SUFFIXES for p in folder.files[suffix] if p.stem == folder.chosen.stem
        ]
    return folder.labels(*SUFFIXES)


def read(found: Collection, files: list[Path]) -> None:
    from rsfast.data.formats.layer_files import read_layers  # its libraries are slow to import

    images = ImageIndex(found.folder, found.folder.images)
    own: dict[Path, list[Layer]] = defaultdict(list)
    shared: list[Layer] = []
    for path in files:
        with found.reading(path):
            image = images.find(f"{path.stem}.tif", path)
            (shared if image is None else own[image]).extend(read_layers(path))
    used: set[Layer] = set()
    for image in images.images:
        split = found.folder.split_of(image)
        layers = own.get(image) or [
            x for x in shared if _split_of(x, found.folder) in (None, split) or not split
        ]
        if layers:
            with found.reading(layers[0].path):
                used.update(_add(found, image, layers, is_own=image in own))
    for layer in shared:
        if layer not in used:
            found.note(
                layer.path, None, "left out, since it lies over no image without a layer of its own"
            )
    found.note_unlabelled(images.images)
    found.read_splits(images.find)


def _split_of(layer: "Layer", folder: Folder) -> str | None:
    return split_named(layer.path.stem) or folder.split_of(layer.path)


def _add(found: Collection, image: Path, layers: Sequence["Layer"], is_own: bool) -> list["Layer"]:
    """Returns the layers that reach the image."""
    from rsfast.data.rasters.geography import georeference_of

    try:
        size, place = image_size(image), georeference_of(image)
    except (ValueError, OSError):
        found.add(image, layers[0].path, [])  # which notes the cause
        return []
    if place is None:
        if is_own:
            raise LabelError(f"is for {image.name}, which has no map coordinates")
        return []
    labels, reaching = [], []
    for layer in layers:
        near, boxes = layer.over(place, size)
        inside = list(_labels(layer, near, boxes, size))
        if is_own and len(layer.names) and not inside:
            raise LabelError(f"has no polygon that lies in {image.name}. Check its CRS")
        if is_own and (outside := len(layer.names) - len(inside)):
            found.note(
                layer.path, None, f"left out {outside:,} features that lie outside {image.name}"
            )
        if is_own or inside or layer.surrounds(place, size):
            labels += inside
            reaching.append(layer)
    if len({layer.has_classes for layer in reaching if layer.names}) > 1:
        classless = next(layer for layer in reaching if layer.names and not layer.has_classes)
        raise LabelError(
            f"of the layers over {image.name}, {classless.path.name} ({classless.title}) has no "
            "class field, and may not hold objects. Give it one, or name the label file to use"
        )
    if reaching:
        found.add(image, reaching[0].path, labels)
    return reaching


def _labels(
    layer: "Layer", near: np.ndarray, boxes: np.ndarray, size: tuple[int, int]
) -> Iterator[Label]:
    """An object that the image's edge leaves little of counts neither way."""
    shares = shared_areas(boxes, np.array([0, 0, *size])) / areas(boxes).clip(1e-12)
    for index, box, share in zip(near.tolist(), boxes.tolist(), shares.tolist(), strict=True):
        is_inside = 0 <= box[0] <= size[0] and 0 <= box[1] <= size[1]
        if math.isfinite(share) and (share > 0 or is_inside):
            yield Label(tuple(box), layer.names[index], layer.places[index], share < LEAST_VISIBLE)
