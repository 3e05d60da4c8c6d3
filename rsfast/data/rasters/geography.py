"""Between an image's pixels and the map."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.transform import AffineTransformer, GCPTransformer, RPCTransformer

from rsfast.data.images import map_driver_for
from rsfast.data.rasters.gdal import open_dataset, reading

LONLAT = CRS.from_string("OGC:CRS84")


@dataclass(frozen=True)
class Georeference:
    """Points are (..., 2). In pixels, 0, 0 is the first pixel's outer corner."""

    path: Path
    crs: CRS | None
    transformer: Callable[[], Any]
    height: float = 0.0  # of the ground, for a satellite's rational polynomials

    @property
    def is_on_earth(self) -> bool:
        return self.crs is not None and (self.crs.is_geographic or self.crs.is_projected)

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        return self._through(pixels, lambda t, x, y, z: t.xy(y, x, z, offset="ul"))

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        return self._through(points, lambda t, x, y, z: t.rowcol(x, y, z, op=np.positive)[::-1])

    def _through(self, points: np.ndarray, function: Callable[..., Any]) -> np.ndarray:
        if not points.size:
            return np.empty(points.shape)
        x, y = points.reshape(-1, 2).T.astype(np.float64)
        try:
            with self.transformer() as transformer:
                found = function(transformer, x, y, np.full_like(x, self.height))
        except CPLE_BaseError as error:
            raise ValueError(f"{self.path} cannot be placed on the map: {error}") from None
        return np.stack(found, axis=-1).reshape(points.shape)


def georeference_of(path: Path) -> Georeference | None:
    """From its transform or world file, its control points, or its rational polynomials."""
    if (driver := map_driver_for(path)) is None:
        return None
    with open_dataset(path, driver) as file, reading(path):
        if not file.transform.is_identity and not file.transform.is_degenerate:
            return Georeference(path, file.crs, partial(AffineTransformer, file.transform))
        points, crs = file.gcps
        if points:
            return Georeference(path, crs, partial(GCPTransformer, points))
        if rpcs := file.rpcs:
            return Georeference(
                path, CRS.from_epsg(4326), partial(RPCTransformer, rpcs), rpcs.height_off
            )
    return None


def reprojected(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """x is east, or longitude, whatever a CRS's own order."""
    if not points.size:
        return points
    try:
        found = warp.transform(source, target, *points.reshape(-1, 2).T)
    except (CPLE_BaseError, CRSError) as error:
        raise ValueError(f"the coordinates cannot be converted: {error}") from None
    return np.stack(found, axis=-1).reshape(points.shape)
