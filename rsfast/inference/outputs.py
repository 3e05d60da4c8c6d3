"""Which images a command reads, and where its results go. No result replaces an image."""

import glob
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rsfast.bands import Bands
from rsfast.data.images import PICTURE_SUFFIXES, SUFFIXES, files_for, is_image_name, list_files
from rsfast.files import StrPath, new_folder
from rsfast.inference.tables import WRITERS

PICTURE, GEOJSON = "picture", ".geojson"
FORMATS = {PICTURE: PICTURE, "geojson": GEOJSON, "gpkg": ".gpkg", "coco": ".json", "csv": ".csv"}


def find_images(sources: Sequence[StrPath], bands: Bands) -> list[Path]:
    """Each source is a file, a folder or a pattern, in which ** stands for any folders."""
    found = []
    for source in sources:
        if (path := Path(source)).is_dir():
            files = list_files(path)
        elif path.exists() or (len(sources) > 1 and not glob.has_magic(str(source))):
            files = [path]  # one that is missing among others is reported in its turn
        elif glob.has_magic(str(source)):
            files = sorted(filter(is_image_name, map(Path, glob.glob(str(source), recursive=True))))
        else:
            raise FileNotFoundError(f"There is no image or folder {source}.")
        if not files:
            raise ValueError(f"{source} holds no images ({', '.join(SUFFIXES)}).")
        found += files
    # The two files of a pair are one scene.
    return list(dict.fromkeys(files_for(path, bands)[0] for path in found))


@dataclass(frozen=True)
class Outputs:
    tables: list[Path]  # each for all the images
    own: dict[Path, list[Path]]  # each image's files
    if_on_map: dict[Path, Path]  # and one more, should it have map coordinates


def plan_outputs(
    images: Sequence[Path],
    bands: Bands,
    outs: Sequence[StrPath],
    command: str,
    formats: Sequence[str] = (),
) -> Outputs:
    """Each of `outs` is a table, one image's picture, or a folder for each image's `formats`."""
    if unknown := [name for name in formats if name not in FORMATS]:
        raise ValueError(f"A format must be one of {', '.join(FORMATS)}, not {unknown[0]!r}.")
    plan = Outputs([], {image: [] for image in images}, {})
    suffixes = (*PICTURE_SUFFIXES, *WRITERS) if command == "predict" else PICTURE_SUFFIXES
    paths = list(map(Path, outs)) or [new_folder(Path("runs", command))]
    folders = [path for path in paths if path.is_dir() or not path.suffix]
    if formats and not folders:
        raise ValueError("--format is for a folder of results. A file's suffix gives its format.")
    for path in paths:
        if path in folders:
            _plan_folder(plan, path, [FORMATS[name] for name in formats])
        elif path.suffix.lower() not in suffixes:
            raise ValueError(f"{path} must be a folder, or end in one of {', '.join(suffixes)}.")
        elif path.suffix.lower() in WRITERS:
            plan.tables.append(path)
        elif len(images) > 1:
            raise ValueError(f"There are {len(images)} images, so {path} must be a folder.")
        else:
            plan.own[images[0]].append(path)
    _check_places(plan, {file for image in images for file in files_for(image, bands)})
    return plan


def _plan_folder(plan: Outputs, folder: Path, formats: Sequence[str]) -> None:
    """Images from several folders keep their places below the one that they share."""
    places = {image: Path(os.path.abspath(image)) for image in plan.own}
    root = os.path.commonpath([place.parent for place in places.values()])
    stems = Counter(str(place.with_suffix("")).casefold() for place in places.values())
    for image, place in places.items():
        copy = folder / place.relative_to(root)
        stem = image.stem if stems[str(place.with_suffix("")).casefold()] == 1 else image.name
        picture = copy.name if copy.suffix.lower() in PICTURE_SUFFIXES else f"{copy.name}.png"
        names = (picture if suffix == PICTURE else stem + suffix for suffix in formats or [PICTURE])
        plan.own[image] += map(copy.with_name, names)
        if not formats:
            plan.if_on_map[image] = copy.with_name(stem + GEOJSON)


def _check_places(plan: Outputs, images: set[Path]) -> None:
    def identity(path: Path) -> tuple[int, int]:
        return (facts := path.stat()).st_dev, facts.st_ino

    taken = {identity(image): image for image in images if image.exists()}
    labels = {str(image.resolve().with_suffix("")) for image in taken.values()}
    own = dict.fromkeys(path for paths in plan.own.values() for path in paths)
    for path in filter(Path.exists, [*own, *plan.tables]):
        if image := taken.get(identity(path)):
            raise ValueError(f"The picture would replace {image}. Write it somewhere else.")
        if path in own and path.suffix in WRITERS and str(path.resolve().with_suffix("")) in labels:
            raise ValueError(
                f"{path} may hold that image's labels. Write the results somewhere else."
            )
    # Now, since a scene's results come late.
    for folder in dict.fromkeys(path.parent for path in (*own, *plan.tables)):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"The folder {folder} cannot be written to.")
