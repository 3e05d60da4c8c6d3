"""Prediction on many files: read ahead, written as they come, and shared among processes."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rsfast.data.images import map_driver_for
from rsfast.data.rasters import Raster
from rsfast.data.workers import map_ahead
from rsfast.files import StrPath, save_image
from rsfast.inference.detections import Detections, Options
from rsfast.inference.detector import Detector, Prepared
from rsfast.inference.drawing import draw
from rsfast.inference.footprints import Finding, place_on_map
from rsfast.inference.outputs import GEOJSON, Outputs, find_images, plan_outputs
from rsfast.inference.tables import WRITERS
from rsfast.processes import joining

if TYPE_CHECKING:
    from rsfast.data.rasters.geography import Georeference

MOST_WRITERS = 8
LONGEST_WAIT = timedelta(days=30)  # of a process for the others, whose scenes may be far larger


class Outcome(NamedTuple):
    image: Path
    found: Detections | None
    files: list[Path]  # that hold its results, or will once all the images are done
    error: str | None = None  # why it has none


class _Opened(NamedTuple):
    raster: Raster
    place: "Georeference | None"
    files: list[Path]


def predict_files(
    detector: Detector,
    sources: StrPath | Sequence[StrPath],
    out: StrPath | Sequence[StrPath] = (),
    *,
    formats: Sequence[str] = (),
    progress: Callable[[Path, int, int], None] | None = None,
    **options: Any,
) -> Iterator[Outcome]:
    """Run a detector on files, folders or patterns, and write the results. It gives each in turn.

    Each of `out` is a picture, a folder, or a .geojson, .gpkg, .json (COCO) or .csv file for all
    the images, which is written at the end. A folder gets each image's `formats`; by default a
    picture, and GeoJSON where it has map coordinates. `options` are those of `Detector.predict`,
    and `progress` also gets the scene's path. A file that cannot be read gives an `error`.

    Under torchrun, every process must call this. They share the files, and the first gives all the
    outcomes once all are done.
    """
    chosen = Options(**options)
    bands = detector.bands_for(chosen)

    def plan() -> Outputs:
        images = find_images(_listed(sources), bands)
        return plan_outputs(images, bands, _listed(out), "predict", formats)

    with joining(torch.device("cpu"), LONGEST_WAIT) as processes:
        outputs: Outputs = processes.follow(plan() if processes.leads else None)  # type: ignore[assignment]
        share = processes.share(list(outputs.own), detector.group)
        kept = {}
        for outcome, finding in _predict_each(detector, share, outputs, chosen, progress):
            if outputs.tables or processes.joined:
                kept[outcome.image] = outcome, finding
            if not processes.joined:
                yield outcome
        kept = {image: pair for part in processes.gather(kept) for image, pair in part.items()}
    if processes.leads:
        ordered = [kept[image] for image in outputs.own if image in kept]
        findings = [finding for _, finding in ordered if finding]
        for table in outputs.tables if findings else ():
            WRITERS[table.suffix.lower()](findings, table)
        if processes.joined:
            yield from (outcome for outcome, _ in ordered)


def _listed(paths: StrPath | Sequence[StrPath]) -> Sequence[StrPath]:
    return paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]


def _predict_each(
    detector: Detector,
    images: Sequence[Path],
    outputs: Outputs,
    options: Options,
    progress: Callable[[Path, int, int], None] | None,
) -> Iterator[tuple[Outcome, Finding | None]]:
    def load(image: Path) -> tuple[_Opened | str, Prepared | None]:
        try:
            raster = detector.open(image, options)
            opened = _Opened(raster, *_place_and_files(image, outputs))
            return opened, None if detector.is_scene(raster, options) else detector.prepare(raster)
        except (ValueError, FileNotFoundError) as error:
            return str(error), None

    def detected() -> Iterator[tuple[Path, _Opened | str, Detections | None]]:
        loaded = detector.detect_each(load, images, len(images), options)
        for image, (opened, found) in zip(images, loaded, strict=True):
            if found is None and not isinstance(opened, str):
                try:
                    found = detector.detect_scene(
                        opened.raster, options, progress and partial(progress, image)
                    )
                except ValueError as error:
                    opened = str(error)
            yield image, opened, found

    def write(item: tuple[Path, _Opened | str, Any]) -> tuple[Outcome, Finding | None]:
        image, opened, found = item
        if isinstance(opened, str):
            return Outcome(image, None, [], opened), None
        try:
            with opened.raster as raster:
                finding = place_on_map(image, raster.size, found, opened.place)
                for path in opened.files:
                    if writer := WRITERS.get(path.suffix.lower()):
                        writer([finding], path)
                    else:
                        save_image(draw(raster, found), path)
        except ValueError as error:
            return Outcome(image, None, [], str(error)), None
        return Outcome(image, found, opened.files + outputs.tables), finding

    writers = min(max(1, torch.get_num_threads() // 2), MOST_WRITERS)
    return map_ahead(write, detected(), writers, writers - 1)


def _place_and_files(image: Path, outputs: Outputs) -> tuple["Georeference | None", list[Path]]:
    files, extra = outputs.own[image], outputs.if_on_map.get(image)
    suffixes = {path.suffix.lower() for path in (*files, *outputs.tables)}
    if not (extra or suffixes & {GEOJSON, ".gpkg", ".csv"}):
        return None, files
    place = None
    if map_driver_for(image):  # which spares plain pictures the import
        from rsfast.data.rasters.geography import georeference_of

        place = georeference_of(image)
    if place is not None and place.is_on_earth:
        return place, [*files, extra] if extra else files
    if GEOJSON in suffixes:
        raise ValueError(
            f"{image} has no {'CRS' if place else 'map coordinates or CRS'}, and GeoJSON needs "
            "longitudes and latitudes. Write a .gpkg, .json or .csv file instead."
        )
    return place, files
