"""Reads GeoJSON and GeoPackage files, and lays their polygons over an image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.errors import CRSError
from shapely.affinity import translate
from shapely.errors import ShapelyError

from rsfast.data.formats.text import LabelError, parse_json, read_text
from rsfast.data.rasters.geography import LONLAT, Georeference, reprojected
from rsfast.names import plain_name

LARGEST_FILE = 1 << 30
# The first that a layer has gives its classes.
CLASS_FIELDS = (
    *("class", "class_name", "classname", "label", "category", "category_name", "type", "name"),
    *("class_id", "category_id", "type_id", "classvalue"),
)


@dataclass(frozen=True, eq=False)
class Layer:
    path: Path
    title: str
    crs: CRS | None  # None for that of the image
    shapes: np.ndarray
    names: list[str]
    places: list[str]  # how to find each feature in the file
    has_classes: bool

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.shapes)

    def over(self, image: Georeference, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The features that may lie in an image, and their boxes in its pixels."""
        outline = self._outline(image, size)
        turns = (-360, 0, 360) if _is_in_degrees(self.crs or image.crs) else (0,)
        near = np.unique(self._tree.query([translate(outline, turn) for turn in turns])[1])
        points, owners = shapely.get_coordinates(self.shapes[near], return_index=True)
        if not len(near):
            return near, np.empty((0, 4))
        points = self._converted(points, self.crs, image.crs)
        if _is_in_degrees(image.crs):  # whose longitudes may run past 180
            middle = image.to_map(np.divide([size], 2))[0, 0]
            points[:, 0] -= 360 * np.round((points[:, 0] - middle) / 360)
        pixels = image.to_pixels(points)
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        return near, np.hstack([f.reduceat(pixels, firsts) for f in (np.minimum, np.maximum)])

    def surrounds(self, image: Georeference, size: tuple[int, int]) -> bool:
        """Whether the image lies among its features, and so was looked at and found empty."""
        return bool(self._extent.intersects(self._outline(image, size).centroid))

    @cached_property
    def _extent(self) -> Any:
        return shapely.box(*shapely.total_bounds(self.shapes)) if self.names else shapely.Polygon()

    def _outline(self, image: Georeference, size: tuple[int, int]) -> Any:
        """A little more than the image's bounds, in the layer's coordinates."""
        steps = np.meshgrid(*(np.linspace(-0.02, 1.02, 9) * side for side in size))
        points = self._converted(
            image.to_map(np.stack(steps, -1).reshape(-1, 2)), image.crs, self.crs
        )
        return shapely.box(*points.min(0), *points.max(0))

    def _converted(self, points: np.ndarray, source: CRS | None, target: CRS | None) -> np.ndarray:
        try:
            return points if None in (source, target) else reprojected(points, source, target)
        except ValueError as error:
            raise LabelError(str(error)) from None


def _is_in_degrees(crs: CRS | None) -> bool:
    return crs is not None and crs.is_geographic


def read_layers(path: Path) -> list[Layer]:
    try:
        return list(_read_package(path) if path.suffix.lower() == ".gpkg" else [_read_json(path)])
    except (KeyError, TypeError, AttributeError, IndexError, ShapelyError, CRSError) as error:
        raise LabelError(f"is not a layer of polygons ({error!r:.200})") from None


def _read_json(path: Path) -> Layer:
    """Not through GDAL, which would fetch a CRS that the file gives as a link."""
    document = parse_json(read_text(path, LARGEST_FILE))
    features = [document] if document["type"] == "Feature" else document["features"]
    shapes = np.empty(len(features), object)
    for index, feature in enumerate(features):
        try:
            shapes[index] = feature["geometry"] and shapely.geometry.shape(feature["geometry"])
        except (ValueError, TypeError, ShapelyError) as error:
            raise LabelError(f"has a faulty feature {index + 1} ({error})") from None
    properties = [feature.get("properties") or {} for feature in features]
    field = _class_field(list({key: None for own in properties for key in own}))
    crs: CRS | None = LONLAT
    if named := document.get("crs"):  # as the standard before RFC 7946 allowed
        *_, authority, code = filter(
            None, (part for part in named["properties"]["name"].split(":") if "." not in part)
        )
        crs = CRS.from_authority(authority, code)
    elif len(shapes) and np.abs(shapely.get_coordinates(shapes)).max(initial=0) > 360:
        crs = None  # so they are no degrees
    return _layer(path, path.stem, crs, shapes, field and [own.get(field) for own in properties])


def _read_package(path: Path) -> Iterator[Layer]:
    import pyogrio

    with path.open("rb") as file:  # or GDAL would try drivers that open URLs
        if file.read(16) != b"SQLite format 3\0":
            raise LabelError("is not a GeoPackage")
    try:
        for title, kind in pyogrio.list_layers(path):
            if kind is not None:
                facts, _, shapes, columns = pyogrio.raw.read(path, layer=title)
                field = _class_field(fields := facts["fields"].tolist())
                classes = field and columns[fields.index(field)].tolist()
                crs = CRS.from_user_input(facts["crs"]) if facts["crs"] else None
                crs = crs if crs and (crs.is_geographic or crs.is_projected) else None
                yield _layer(path, title, crs, shapely.from_wkb(shapes), classes)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise LabelError(f"cannot be read ({error})") from None


def _class_field(fields: Sequence[str]) -> str | None:
    known = {plain_name(field): field for field in fields}
    return next((known[key] for key in map(plain_name, CLASS_FIELDS) if key in known), None)


def _layer(path: Path, title: str, crs: CRS | None, shapes: np.ndarray, classes: Any) -> Layer:
    """Features without a shape are left out. Without a class field, all have the layer's name."""
    present = np.flatnonzero(~(shapely.is_missing(shapes) | shapely.is_empty(shapes))).tolist()
    if present and not (shapely.get_dimensions(shapes[present]) > 0).any():
        raise LabelError(f"has only points in {title}, and a box needs an extent")
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    if len(faulty := owners[~np.isfinite(points).all(1)]):
        raise LabelError(f"has a coordinate that is no number in feature {faulty[0] + 1}")
    names = [_class_name(classes[i], i) if classes else title for i in present]
    places = [f"feature {i + 1}" for i in present]
    return Layer(path, title, crs, shapes[present], names, places, bool(classes))


def _class_name(value: Any, index: int) -> str:
    if value is None or value != value or not str(value).strip():
        raise LabelError(f"has no class for feature {index + 1}")
    return " ".join(
        str(int(value) if isinstance(value, float) and value.is_integer() else value).split()
    )
