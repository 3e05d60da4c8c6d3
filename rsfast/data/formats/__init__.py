"""Recognises a data set as it was downloaded, and reads it. Nothing is written into it.

A format is a module with LOOKS_FOR, `label_files(folder)`, which is empty if the folder is in
another format, and `read(collection, files)`.
"""

import os
from pathlib import Path
from types import ModuleType

from rsfast.bands import Bands
from rsfast.data.dataset import Dataset
from rsfast.data.formats import coco, dota, layers, nwpu, vedai, voc, yolo
from rsfast.data.formats.collection import Collection
from rsfast.data.formats.folder import Folder, is_for_labels
from rsfast.data.formats.headers import Headers
from rsfast.files import StrPath

# In order of precedence, but for a data.yaml, which goes before all others.
FORMATS = {
    "nwpu": nwpu,
    "vedai": vedai,
    "voc": voc,
    "coco": coco,
    "dota": dota,
    "yolo": yolo,
    "geo": layers,
}
CLIMBED = 3  # folders above labels that were named, in search of their images


def open_dataset(data: StrPath, format: str | None = None, bands: Bands | None = None) -> Dataset:
    """Read the labels and the images' sizes. A label that cannot be read is an error.

    `data` is a folder, or the label file or label folder to use within one. `format` settles it for
    a folder with labels in several. `bands` default to red, green and blue.
    """
    dataset = scan_dataset(data, format, bands)
    dataset.refuse_errors()
    return dataset


def scan_dataset(data: StrPath, format: str | None = None, bands: Bands | None = None) -> Dataset:
    """As `open_dataset`, but labels that cannot be read are only listed, in `errors`."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}.")
    path = Path(data)
    if not path.exists():
        raise FileNotFoundError(f"There is no data folder {path}.")
    folder = Folder(path) if path.is_dir() else Folder(path.parent, path)
    name, reader, files = _recognised(folder, format)
    has_settings = reader is yolo and yolo.has_settings(folder)
    if not (has_settings or folder.images) and (wider := _with_images(folder)):
        folder, files = wider, reader.label_files(wider)
    with Headers() as headers:
        if not has_settings:  # which name the images themselves
            headers.read_ahead(folder.images)
        reader.read(found := Collection(folder, bands, headers), files)
    dataset = found.dataset(name)
    if not dataset.samples:
        dataset.refuse_errors()
        first = f" {dataset.problems[0]}." if dataset.problems else ""
        raise ValueError(f"{path} has {name} labels, but no image for any of them.{first}")
    return dataset


def _recognised(folder: Folder, wanted: str | None) -> tuple[str, ModuleType, list[Path]]:
    names = [wanted] if wanted else ["yolo"] if yolo.has_settings(folder) else list(FORMATS)
    for name in names:
        if files := FORMATS[name].label_files(folder):
            return name, FORMATS[name], files
    sought = "; ".join(f"{name.upper()}: {FORMATS[name].LOOKS_FOR}" for name in names)
    raise ValueError(f"Found no labels in {folder.chosen or folder.root}. Looked for {sought}.")


def _with_images(folder: Folder) -> Folder | None:
    """The nearest folder above that has images, unless the way there leaves the labels' folders."""
    root, chosen = (Path(os.path.abspath(p)) for p in (folder.root, folder.chosen or folder.root))
    for parent in root.parents[:CLIMBED]:
        if not (is_for_labels(root.name) or is_for_labels(parent.name)):
            return None
        if (wider := Folder(parent, chosen)).images:
            return wider
        root = parent
    return None
