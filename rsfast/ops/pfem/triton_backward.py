"""The PFEM gate's backward kernels; triton_forward.py has the conventions.

dt is the gradient inside the SiLU. `gradients` holds the parameters', in their order, and
`d_pooled` (2, B, C) those of the gate's logits and of the pooled values.
"""

import triton
import triton.language as tl

from rsfast.ops.pfem.triton_forward import (
    CHUNKS,
    GATE_STEP,
    IMAGES,
    branch_sum,
    norm_of,
    recall,
    record,
)
from rsfast.ops.triton_common import load_float, span, store_float
from rsfast.ops.triton_tiles import locate_tile, pointers


@triton.jit
def through_silu(dy, maps, parameters, moments, pooled, tile, images, channels):
    """dt, the gate, and the maps as `branch_sum` gives them."""
    gate = load_float(pooled + (2 * images + tile[0]) * channels + tile[2], tile[2] < channels)
    t, values = branch_sum(maps, parameters, moments, gate, tile, channels)
    s = tl.sigmoid(t)
    return load_float(pointers(dy, tile), tile[4]) * s * (1 + t * (1 - s)), gate, values


@triton.jit(do_not_specialize=["images"])
def gather_gradient_kernel(
    dy,
    maps,
    parameters,
    moments,
    pooled,
    gathered,
    images,
    channels,
    area,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Quantities: the sums of dt times each map, then the sum of dt."""
    tile, chunks = locate_tile(channels, area, POSITIONS, CHANNELS), tl.cdiv(area, POSITIONS)
    dt, _gate, values = through_silu(dy, maps, parameters, moments, pooled, tile, images, channels)
    for m in tl.static_range(3):
        record(gathered, m, tl.sum(dt * values[m], 0), tile, images, channels, chunks)
    record(gathered, 3, tl.sum(dt, 0), tile, images, channels, chunks)


@triton.jit
def sum_chunks(gathered, quantity, image, images, channels, chunks):
    total = tl.zeros((IMAGES, CHUNKS), tl.float32)
    for start in range(0, chunks, CHUNKS):
        total += recall(gathered, quantity, image, span(start, CHUNKS), images, channels, chunks)[0]
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["images", "chunks"])
def through_sum_kernel(gathered, moments, pooled, d_pooled, gradients, images, channels, chunks):
    """One program a channel: the branches' norms, and the gate's logits and bias."""
    c = tl.program_id(0).to(tl.int64)
    of_gate, of_bias = tl.zeros((IMAGES,), tl.float32), tl.zeros((IMAGES,), tl.float32)
    of_first, of_second = tl.zeros((IMAGES,), tl.float32), tl.zeros((IMAGES,), tl.float32)
    for first in range(0, images, IMAGES):
        image = span(first, IMAGES)
        gate = load_float(pooled + (2 * images + image) * channels + c, image < images)
        d_logit = sum_chunks(gathered, 0, image, images, channels, chunks) * gate * (1 - gate)
        tl.store(d_pooled + image * channels + c, d_logit, mask=image < images)
        of_gate += d_logit
        of_first += sum_chunks(gathered, 1, image, images, channels, chunks)
        of_second += sum_chunks(gathered, 2, image, images, channels, chunks)
        of_bias += sum_chunks(gathered, 3, image, images, channels, chunks)
    tl.store(gradients + 2 * channels + c, tl.sum(of_first) * tl.load(moments + 7 * channels + c))
    tl.store(gradients + 4 * channels + c, tl.sum(of_second) * tl.load(moments + 8 * channels + c))
    tl.store(gradients + 3 * channels + c, tl.sum(of_bias))
    tl.store(gradients + 5 * channels + c, tl.sum(of_bias))
    tl.store(gradients + (6 + channels) * channels + c, tl.sum(of_gate))


@triton.jit
def logit_block(d_pooled, image, outputs, images, channels):
    live = (image < images)[:, None] & (outputs < channels)[None, :]
    return load_float(d_pooled + image[:, None] * channels + outputs[None, :], live)


@triton.jit(do_not_specialize=["images"])
def through_gate_kernel(gate_weight, pooled, d_pooled, gradients, images, channels):
    """One program a channel: its column of the gate's weight, its pooled values, and x's norm."""
    c = tl.program_id(0).to(tl.int64)
    for start in range(0, channels, GATE_STEP):
        outputs, column = span(start, GATE_STEP), tl.zeros((GATE_STEP,), tl.float32)
        for first in range(0, images, IMAGES):
            image = span(first, IMAGES)
            pool = load_float(pooled + (images + image) * channels + c, image < images)
            column += tl.sum(
                logit_block(d_pooled, image, outputs, images, channels) * pool[:, None], 0
            )
        tl.store(gradients + (6 + outputs) * channels + c, column, mask=outputs < channels)

    of_weight, of_bias = tl.zeros((IMAGES,), tl.float32), tl.zeros((IMAGES,), tl.float32)
    for first in range(0, images, IMAGES):
        image, d_pool = span(first, IMAGES), tl.zeros((IMAGES,), tl.float32)
        for start in range(0, channels, GATE_STEP):
            outputs = span(start, GATE_STEP)
            weights = load_float(gate_weight + outputs * channels + c, outputs < channels)
            d_pool += tl.sum(
                logit_block(d_pooled, image, outputs, images, channels) * weights[None, :], 1
            )
        tl.store(d_pooled + (images + image) * channels + c, d_pool, mask=image < images)
        of_weight += d_pool * load_float(pooled + image * channels + c, image < images)
        of_bias += 2 * d_pool
    tl.store(gradients + c, tl.sum(of_weight))
    tl.store(gradients + channels + c, tl.sum(of_bias))


@triton.jit(do_not_specialize=["images"])
def scatter_kernel(
    dy,
    maps,
    parameters,
    moments,
    pooled,
    peaks,
    d_pooled,
    gradients,
    d_maps,
    images,
    channels,
    area,
    FIXED: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    tile = locate_tile(channels, area, POSITIONS, CHANNELS)
    image, _chunk, c, positions, mask = tile
    live = c < channels
    dt, gate, values = through_silu(dy, maps, parameters, moments, pooled, tile, images, channels)
    for m in tl.static_range(3):
        mean, rstd, scale = norm_of(parameters, moments, m, c, channels)
        if m == 0:
            centred = values[0] - mean
            d_pool = load_float(d_pooled + (images + image) * channels + c, live)[None, :] * scale
            at_peak = (
                positions[:, None] == tl.load(peaks + image * channels + c, mask=live)[None, :]
            )
            d = gate[None, :] * dt + d_pool / area + tl.where(at_peak, d_pool, 0.0)
        else:
            centred = values[m]
            d = scale * dt
        if (FIXED >> m) & 1 == 0:
            d_weight = load_float(gradients + 2 * m * channels + c, live)[None, :]
            d_bias = load_float(gradients + (2 * m + 1) * channels + c, live)[None, :]
            d -= (centred * (rstd * d_weight) + d_bias) * (scale / images / area)
        store_float(pointers(d_maps[m], tile), d, mask)
