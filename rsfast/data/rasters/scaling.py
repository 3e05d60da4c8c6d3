"""From deep values to the 8 bits that a model reads."""

import math
import warnings
from collections.abc import Iterable

import numpy as np

from rsfast.bands import EIGHT_BITS, Limits, Scaling
from rsfast.data.rasters.choice import Choice

CLIPPED = 0.1  # per cent of the values, at each end


def scaling_for(choice: Choice, stored: Scaling) -> Scaling:
    """`stored` is what a model was trained with."""
    count = len(choice.indexes)
    if choice.source.dtype == np.uint8:
        is_for_bytes = 2 < max((high for _, high in stored), default=0) <= 255
        return stored if is_for_bytes else (EIGHT_BITS,) * count
    values = _finite(choice.sample, choice.source.nodata)
    if {*stored} - {EIGHT_BITS}:
        if not values.size or _is_in_units_of(values, stored):
            return stored
        warnings.warn(
            "An image's values are in other units than the model was trained on, so its scaling "
            "is estimated. --range sets it.",
            stacklevel=1,
        )
    return (_natural_limits(values, choice.source.dtype),) * count


def scaling_of(choices: Iterable[Choice]) -> Scaling:
    """For training on these images, band by band."""
    images = [
        [_finite(band, c.source.nodata) for band in c.sample[:: 1 + len(c.sample) // 50_000].T]
        for c in choices
    ]
    return for_deep_values(
        _percentiles(np.concatenate(parts)) for parts in zip(*images, strict=True)
    )


def for_deep_values(scaling: Iterable[Limits]) -> Scaling:
    """Limits of exactly 0 and 255 would mark the weights as trained on 8-bit images."""
    return tuple((low, high + 1e-3 * ((low, high) == EIGHT_BITS)) for low, high in scaling)


def to_bytes(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """(H, W, bands). NaN becomes 0."""
    planes = np.empty((len(scaling), *values.shape[:2]), np.uint8)
    exact = np.float32 if values.dtype.itemsize <= 2 or values.dtype == np.float32 else np.float64
    with np.errstate(over="ignore", invalid="ignore"):
        for band, (low, high) in enumerate(scaling):
            scaled = np.subtract(values[..., band], low, dtype=exact)
            scaled *= 255 / (high - low)
            scaled += 0.5
            planes[band] = np.minimum(np.fmax(scaled, 0, scaled), 255, out=scaled)
    return planes.transpose(1, 2, 0)


def _finite(values: np.ndarray, nodata: float | None) -> np.ndarray:
    kept = np.isfinite(values)
    return values[kept if nodata is None else kept & (values != nodata)]


def _percentiles(values: np.ndarray) -> Limits:
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values.astype(np.float64), [CLIPPED, 100 - CLIPPED]).tolist()
    return (low, high) if high > low else (low - max(1, abs(low)), low + max(1, abs(low)))


def _natural_limits(values: np.ndarray, dtype: np.dtype) -> Limits:
    """One for all the bands, which keeps the hues.

    A picture that fills 0..1 or some number of bits keeps that range, and any other is stretched.
    """
    low, high = _percentiles(values)
    if not values.size or low < 0:
        return low, high
    is_fraction = dtype.kind == "f" and high <= 1
    top = 1.0 if is_fraction else 2.0 ** max(8, math.ceil(math.log2(high + 1))) - 1
    is_well_exposed = high - low > top / 3 and np.median(values) > top / 8
    return (0.0, top) if is_well_exposed else (low, high)


def _is_in_units_of(values: np.ndarray, scaling: Scaling) -> bool:
    """A dark or a bright scene is. One of 0..1 beside a model of 0..10,000 is not."""
    size = max(abs(limit) for limits in scaling for limit in limits)
    usual, large = np.percentile(np.abs(values[::17].astype(np.float64)), [50, 100 - CLIPPED])
    is_fraction = values.dtype.kind == "f" and large <= 2
    return not (is_fraction and size > 100) and bool(usual < 8 * size)
