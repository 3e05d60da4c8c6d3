"""Detections as GeoJSON, GeoPackage, COCO JSON or CSV. A file is replaced whole or not."""

import csv
import json
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rsfast.data.conversion import coco_annotation, coco_document
from rsfast.files import replacing, write_atomically
from rsfast.inference.footprints import Finding, lonlat_geometries

FIELDS = ("image", "class", "score", "x1", "y1", "x2", "y2")
LAYER = "detections"


def _records(finding: Finding) -> Iterator[tuple[Any, ...]]:
    image = str(finding.image).encode(errors="backslashreplace").decode()
    for box, score, name in finding.found.rows():
        yield image, name, round(score, 6), *(round(value, 3) for value in box)


def write_geojson(findings: Sequence[Finding], path: Path) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        separator = "\n"
        for finding in findings:
            for shape, record in zip(lonlat_geometries(finding), _records(finding), strict=True):
                properties = dict(zip(FIELDS, record, strict=True))
                feature = {"type": "Feature", "geometry": shape, "properties": properties}
                file.write(separator + json.dumps(feature, allow_nan=False))
                separator = ",\n"
        file.write("\n]}\n")


def write_geopackage(findings: Sequence[Finding], path: Path) -> None:
    """One layer for each CRS. The other layers of a file that exists are kept."""
    import pyogrio
    import shapely

    by_crs = defaultdict(list)
    for finding in findings:
        by_crs[finding.crs].append(finding)
    with replacing(path, ".gpkg") as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        if path.exists():
            shutil.copyfile(path, partial)
        for number, (crs, members) in enumerate((by_crs or {None: []}).items(), start=1):
            corners = np.concatenate([np.empty((0, 4, 2)), *(m.corners for m in members)])
            records = [record for member in members for record in _records(member)]
            columns = [
                np.array([r[i] for r in records], object if i < 2 else float)
                for i in range(len(FIELDS))
            ]
            try:
                pyogrio.raw.write(
                    *(partial, shapely.to_wkb(shapely.polygons(corners)), columns, FIELDS),
                    layer=LAYER if number == 1 else f"{LAYER}_{number}",
                    driver="GPKG",
                    geometry_type="Polygon",
                    crs=crs,
                )
            except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
                raise OSError(None, str(error)) from None


def write_coco(findings: Sequence[Finding], path: Path) -> None:
    images = [
        {"file_name": str(f.image), "width": f.size[0], "height": f.size[1]} for f in findings
    ]
    annotations = [
        coco_annotation(number, label, record[3:]) | {"score": record[2], "iscrowd": 0}
        for number, finding in enumerate(findings, start=1)
        for label, record in zip(finding.found.labels.tolist(), _records(finding), strict=True)
    ]
    names = findings[0].found.names if findings else ()
    write_atomically(path, json.dumps(coco_document(images, annotations, names)).encode())


def write_csv(findings: Sequence[Finding], path: Path) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        (writer := csv.writer(file)).writerow([*FIELDS, "lon", "lat"])
        for finding in findings:
            centres = (
                [("", "")] * len(finding.found)
                if finding.lonlat is None
                else finding.lonlat[:, 4].tolist()
            )
            for (image, name, *numbers), centre in zip(_records(finding), centres, strict=True):
                writer.writerow([_as_text(image), _as_text(name), *numbers, *centre])


def _as_text(cell: str) -> str:
    """A spreadsheet would take it for a formula."""
    return (
        f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] in "\t\r" else cell
    )


WRITERS: dict[str, Callable[[Sequence[Finding], Path], None]] = {
    ".geojson": write_geojson,
    ".gpkg": write_geopackage,
    ".json": write_coco,
    ".csv": write_csv,
}
