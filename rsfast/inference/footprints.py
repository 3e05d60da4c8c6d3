"""Where an image's boxes lie on the map."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rsfast.inference.detections import Detections

if TYPE_CHECKING:
    from rsfast.data.rasters.geography import Georeference

DECIMALS = 8  # of a degree: a millimetre


class Finding(NamedTuple):
    """An image's detections, with all that a table needs."""

    image: Path
    size: tuple[int, int]
    found: Detections
    corners: np.ndarray  # (N, 4, 2), anticlockwise in `crs`; in pixels if it has no georeference
    crs: str | None = None
    lonlat: np.ndarray | None = None  # (N, 5, 2): the corners, then the centre


def place_on_map(
    image: Path, size: tuple[int, int], found: Detections, place: "Georeference | None"
) -> Finding:
    boxes = found.boxes.double().numpy()
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    if place is None:
        return Finding(image, size, found, corners)
    from rsfast.data.rasters.geography import LONLAT, reprojected

    points = place.to_map(np.concatenate([corners, corners.mean(1, keepdims=True)], axis=1))
    lonlat = None
    if place.is_on_earth:
        try:
            lonlat = reprojected(points, place.crs, LONLAT)
        except ValueError as error:
            raise ValueError(f"{image}: {error}") from None
        if not (np.isfinite(lonlat).all() and (np.abs(lonlat[..., 1]) < 90.001).all()):
            raise ValueError(f"{image} does not lie on the globe. Check its CRS.")
        # The centre goes within -180..180, and its corners stay beside it.
        lonlat[:, 4, 0] -= 360 * np.round(lonlat[:, 4, 0] / 360)
        lonlat[..., 0] -= 360 * np.round((lonlat[..., 0] - lonlat[:, 4:, 0]) / 360)
        lonlat = _anticlockwise(lonlat).round(DECIMALS)
    crs = place.crs.to_wkt() if place.crs else None
    return Finding(image, size, found, _anticlockwise(points)[:, :4], crs, lonlat)


def _anticlockwise(points: np.ndarray) -> np.ndarray:
    first, second = points[:, 2] - points[:, 0], points[:, 3] - points[:, 1]
    is_clockwise = first[:, 0] * second[:, 1] < first[:, 1] * second[:, 0]
    return np.where(is_clockwise[:, None, None], points[:, [0, 3, 2, 1, 4]], points)


def lonlat_geometries(finding: Finding) -> Iterator[dict[str, Any]]:
    """As RFC 7946 has them: a box that crosses the 180th meridian is cut in two."""
    assert finding.lonlat is not None
    for ring in finding.lonlat[:, [0, 1, 2, 3, 0]]:
        if np.abs(ring[:, 0]).max() <= 180:
            yield {"type": "Polygon", "coordinates": [ring.tolist()]}
            continue
        import shapely

        moved = (shapely.Polygon(ring + np.array([turn, 0])) for turn in (-360, 0, 360))
        parts = (shapely.clip_by_rect(polygon, -180, -91, 180, 91) for polygon in moved)
        rings = [
            shapely.geometry.polygon.orient(part).exterior.coords[:] for part in parts if part.area
        ]
        yield {"type": "MultiPolygon", "coordinates": [[part] for part in rings]}
