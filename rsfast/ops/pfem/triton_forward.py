"""The PFEM gate's forward kernels: each tile's statistics, each channel's, then the output.

What the tiles gather is (quantities, C, B, chunks). `parameters` and `running` are in the
operator's order.
"""

import triton
import triton.language as tl

from rsfast.ops.triton_common import blend, load_float, span, store_float
from rsfast.ops.triton_tiles import locate_tile, pointers

# Per-channel kernels walk what the tiles gathered in blocks of this many images and chunks.
IMAGES, CHUNKS = tl.constexpr(16), tl.constexpr(32)
GATE_STEP = tl.constexpr(64)


@triton.jit
def record(gathered, quantity, values, tile, images, channels, chunks):
    at = ((quantity * channels + tile[2]) * images + tile[0]) * chunks + tile[1]
    tl.store(gathered + at, values, mask=tile[2] < channels)


@triton.jit
def recall(gathered, quantity, image, chunk, images, channels, chunks):
    """(IMAGES, CHUNKS) of one quantity, for the channel that this program handles."""
    row = (quantity * channels + tl.program_id(0).to(tl.int64)) * images + image
    mask = (image < images)[:, None] & (chunk < chunks)[None, :]
    return load_float(gathered + row[:, None] * chunks + chunk[None, :], mask), mask


@triton.jit
def sign_of(weight):
    """The norm's maximum is at x's maximum, at its minimum, or everywhere, by the weight's sign."""
    return tl.where(weight > 0, 1.0, tl.where(weight < 0, -1.0, 0.0))


@triton.jit(do_not_specialize=["images"])
def gather_kernel(
    maps,
    gate_norm_weight,
    gathered,
    images,
    channels,
    area,
    MAPS: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Quantities: x's peak and its place, then each map's mean and its squares about that mean."""
    tile = locate_tile(channels, area, POSITIONS, CHANNELS)
    image, chunk, c, _positions, mask = tile
    chunks, count = tl.cdiv(area, POSITIONS), tl.minimum(area - chunk * POSITIONS, POSITIONS)
    for m in tl.static_range(MAPS):
        values = load_float(pointers(maps[m], tile), mask)
        # Summed about the tile's first value: activations far from zero keep their accuracy.
        corner = maps[m][0] + image * maps[m][1] + chunk * POSITIONS * maps[m][3]
        origin = load_float(corner + c * maps[m][2], c < channels)
        mean = origin + tl.sum(tl.where(mask, values - origin[None, :], 0.0), 0) / count
        deviation = tl.where(mask, values - mean[None, :], 0.0)
        record(gathered, 2 + 2 * m, mean, tile, images, channels, chunks)
        record(
            gathered, 3 + 2 * m, tl.sum(deviation * deviation, 0), tile, images, channels, chunks
        )
        if m == 0:
            sign = sign_of(load_float(gate_norm_weight + c, c < channels))
            signed = tl.where(mask, values * sign[None, :], -float("inf"))
            peak = tl.max(signed, 0)
            place = tl.where(signed == peak[None, :], tl.arange(0, POSITIONS)[:, None], POSITIONS)
            record(gathered, 0, peak, tile, images, channels, chunks)
            record(gathered, 1, tl.min(place, 0).to(tl.float32), tile, images, channels, chunks)


@triton.jit
def batch_moment(
    gathered, m, centre, images, channels, area, SQUARED: tl.constexpr, POSITIONS: tl.constexpr
):
    """The mean over the batch of (value - centre), or of its square."""
    chunks = tl.cdiv(area, POSITIONS)
    total = tl.zeros((IMAGES, CHUNKS), tl.float32)
    for first in range(0, images, IMAGES):
        for start in range(0, chunks, CHUNKS):
            image, chunk = span(first, IMAGES), span(start, CHUNKS)
            mean, mask = recall(gathered, 2 + 2 * m, image, chunk, images, channels, chunks)
            offset = tl.where(mask, mean - centre, 0.0)
            term = offset * tl.minimum(area - chunk * POSITIONS, POSITIONS)[None, :]
            if SQUARED:
                term = (
                    term * offset
                    + recall(gathered, 3 + 2 * m, image, chunk, images, channels, chunks)[0]
                )
            total += term
    return tl.sum(total) / images / area


@triton.jit(do_not_specialize=["images"])
def summarise_kernel(
    x,
    parameters,
    running,
    eps,
    gathered,
    moments,
    pooled,
    peaks,
    images,
    channels,
    area,
    FIXED: tl.constexpr,
    POSITIONS: tl.constexpr,
):
    """One program a channel. Bit m of FIXED says that norm m uses its running statistics."""
    c, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(area, POSITIONS)
    count = tl.cast(images, tl.float32) * area
    for m in tl.static_range(2, -1, -1):  # ends on x, whose moments the pools need
        if (FIXED >> m) & 1:
            mean = tl.load(running[2 * m] + c).to(tl.float32)
            variance = tl.load(running[2 * m + 1] + c).to(tl.float32)
        else:
            origin = tl.load(gathered + ((2 + 2 * m) * channels + c) * images * chunks)
            mean = origin + batch_moment(
                gathered, m, origin, images, channels, area, False, POSITIONS
            )
            variance = batch_moment(gathered, m, mean, images, channels, area, True, POSITIONS)
        rstd = 1 / tl.sqrt(variance + eps[m])
        tl.store(moments + m * channels + c, mean)
        tl.store(moments + (3 + m) * channels + c, variance * count / tl.maximum(count - 1, 1.0))
        tl.store(moments + (6 + m) * channels + c, rstd)

    weight, bias = (
        tl.load(parameters[0] + c).to(tl.float32),
        tl.load(parameters[1] + c).to(tl.float32),
    )
    for first in range(0, images, IMAGES):
        image = span(first, IMAGES)
        total, peak = tl.zeros((IMAGES,), tl.float32), tl.full((IMAGES,), -float("inf"), tl.float32)
        peak_at = tl.zeros((IMAGES,), tl.int64)
        for start in range(0, chunks, CHUNKS):
            chunk = span(start, CHUNKS)
            means, mask = recall(gathered, 2, image, chunk, images, channels, chunks)
            counts = tl.minimum(area - chunk * POSITIONS, POSITIONS)[None, :]
            total += tl.sum(tl.where(mask, (means - mean) * counts, 0.0), 1)
            tops = recall(gathered, 0, image, chunk, images, channels, chunks)[0]
            tops = tl.where(mask, tops, -float("inf"))
            places = recall(gathered, 1, image, chunk, images, channels, chunks)[0].to(tl.int64)
            top = tl.max(tops, 1)
            places = tl.where(tops == top[:, None], chunk[None, :] * POSITIONS + places, area)
            peak_at = tl.where(top > peak, tl.min(places, 1), peak_at)
            peak = tl.maximum(peak, top)
        live = image < images
        extreme = load_float(
            x[0] + image * x[1] + c * x[2] + peak_at * x[3], live & (peak_at < area)
        )
        normalised = (total / area + (extreme - mean)) * rstd
        tl.store(peaks + image * channels + c, peak_at, mask=live)
        tl.store(pooled + image * channels + c, normalised, mask=live)
        tl.store(
            pooled + (images + image) * channels + c, weight * normalised + 2 * bias, mask=live
        )


@triton.jit
def norm_of(parameters, moments, m: tl.constexpr, c, channels):
    """Norm m's mean, 1 / deviation, and weight / deviation, each as (1, CHANNELS)."""
    rstd = load_float(moments + (6 + m) * channels + c, c < channels)
    scale = load_float(parameters[2 * m] + c, c < channels) * rstd
    return (
        load_float(moments + m * channels + c, c < channels)[None, :],
        rstd[None, :],
        scale[None, :],
    )


@triton.jit
def branch_sum(maps, parameters, moments, gate, tile, channels):
    """The sum inside the SiLU, and its three maps: x as it is, the branches centred."""
    c, mask = tile[2], tile[4]
    mean1, _rstd1, scale1 = norm_of(parameters, moments, 1, c, channels)
    mean2, _rstd2, scale2 = norm_of(parameters, moments, 2, c, channels)
    bias = load_float(parameters[3] + c, c < channels) + load_float(parameters[5] + c, c < channels)
    x = load_float(pointers(maps[0], tile), mask)
    first = load_float(pointers(maps[1], tile), mask) - mean1
    second = load_float(pointers(maps[2], tile), mask) - mean2
    return bias[None, :] + gate[None, :] * x + scale1 * first + scale2 * second, (x, first, second)


@triton.jit(do_not_specialize=["images"])
def activate_kernel(
    maps,
    parameters,
    moments,
    pooled,
    y,
    images,
    channels,
    area,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Every tile works out its own channels' gate, which saves a launch."""
    tile = locate_tile(channels, area, POSITIONS, CHANNELS)
    image, chunk, c, _positions, mask = tile
    logits = load_float(parameters[7] + c, c < channels)
    for start in range(0, channels, GATE_STEP):
        inputs = span(start, GATE_STEP)
        pool = load_float(pooled + (images + image) * channels + inputs, inputs < channels)
        live = (c < channels)[:, None] & (inputs < channels)[None, :]
        weights = load_float(parameters[6] + c[:, None] * channels + inputs[None, :], live)
        logits += tl.sum(weights * pool[None, :], 1)
    gate = tl.sigmoid(logits)
    if chunk == 0:
        tl.store(pooled + (2 * images + image) * channels + c, gate, mask=c < channels)
    t = branch_sum(maps, parameters, moments, gate, tile, channels)[0]
    store_float(pointers(y, tile), t * tl.sigmoid(t), mask)


@triton.jit
def track_kernel(moments, running, batches, momentum, channels):
    """`running` has each norm's mean and variance, each with its stride."""
    c = span(tl.program_id(0) * GATE_STEP, GATE_STEP)
    for i in tl.static_range(6):
        value = load_float(moments + (i % 2 * 3 + i // 2) * channels + c, c < channels)
        blend(running[i][0] + c * running[i][1], value, momentum, c < channels)
    if tl.program_id(0) == 0:
        for m in tl.static_range(3):
            tl.atomic_add(batches[m], 1, sem="relaxed")
