"""The kernels of a folded model. A map is (pointer, image stride, pixel stride).

A program of the first three owns a tile of y: ROWS pixels, numbered through all the images, by
COLUMNS channels. Heights and widths are not specialised, so a new image size compiles little.
"""

import triton
import triton.language as tl

from rsfast.ops.norm_act.triton_activations import activated
from rsfast.ops.triton_common import load_float, product, span, store_float

SIZES = ["images", "height", "width"]
SOURCE_SIZES = ["source_height", "source_width", "taps_across", "stride", "above", "left"]


@triton.jit
def own_tile(images, height, width, channels, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each pixel's image, row, column and whether it exists, and the channels."""
    blocks = tl.cdiv(channels, COLUMNS)
    pixel = span((tl.program_id(0) // blocks).to(tl.int64) * ROWS, ROWS)
    image = pixel // (height * width)
    position = (pixel - image * (height * width)).to(tl.int32)
    c = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    return image, position // width, position % width, image < images, c


@triton.jit
def at(map, image, position, c):
    return map[0] + (image * map[1] + position.to(tl.int64) * map[2])[:, None] + c[None, :]


@triton.jit
def finish(
    sums,
    tile,
    bias,
    before,
    gains,
    after,
    y,
    width,
    channels,
    HALVED: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    image, row, column, exists, c = tile
    position, mask = row * width + column, exists[:, None] & (c < channels)[None, :]
    sums += load_float(bias + c, c < channels)[None, :]
    if before is not None:
        place = row // 2 * ((width + 1) // 2) + column // 2 if HALVED else position
        addend = load_float(at(before, image, place, c), mask)
        if gains is not None:
            addend *= load_float(gains + image[:, None] * channels + c[None, :], mask)
        sums += addend
    sums = activated(sums, 0.0, ACTIVATION)
    if after is not None:
        sums += load_float(at(after, image, position, c), mask)
    store_float(at(y, image, position, c), sums, mask)


@triton.jit(do_not_specialize=[*SIZES, *SOURCE_SIZES, "dilation"])
def convolve_kernel(
    x,
    weight,  # (outputs, taps, inputs)
    depth,
    inputs,
    source_height,
    source_width,
    taps_across,
    stride,
    above,
    left,
    dilation,
    bias,
    before,
    gains,
    after,
    y,
    images,
    height,
    width,
    channels,
    HALVED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STEP_IS_IN_ONE_TAP: tl.constexpr,
):
    tile = own_tile(images, height, width, channels, ROWS, COLUMNS)
    image, row, column, exists, c = tile
    top, edge = (row * stride - above)[:, None], (column * stride - left)[:, None]
    starts = x[0] + (image * x[1])[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, depth, STEP):
        k = first + tl.arange(0, STEP)
        weight_mask = (c < channels)[None, :]
        if STEP_IS_IN_ONE_TAP:  # so that a pixel's channels come in wide loads
            tap = first // inputs
            source = (tl.multiple_of(first - tap * inputs, STEP) + tl.arange(0, STEP))[None, :]
            mask = exists[:, None]
        else:
            tap, source = (k // inputs)[None, :], (k % inputs)[None, :]
            mask = exists[:, None] & (k < depth)[None, :]
            weight_mask &= (k < depth)[:, None]
        down, across = top + tap // taps_across * dilation, edge + tap % taps_across * dilation
        mask &= (down >= 0) & (down < source_height) & (across >= 0) & (across < source_width)
        offsets = (down * source_width + across).to(tl.int64) * x[2] + source
        pixels = tl.load(starts + offsets, mask=mask, other=0.0)
        weights = tl.load(weight + c[None, :] * depth + k[:, None], mask=weight_mask, other=0.0)
        sums = product(pixels, weights, sums, "ieee")
    finish(sums, tile, bias, before, gains, after, y, width, channels, HALVED, ACTIVATION)


@triton.jit(do_not_specialize=SIZES)
def finish_kernel(
    x,
    bias,
    before,
    gains,
    after,
    y,
    images,
    height,
    width,
    channels,
    HALVED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    tile = own_tile(images, height, width, channels, ROWS, COLUMNS)
    image, row, column, exists, c = tile
    mask = exists[:, None] & (c < channels)[None, :]
    sums = load_float(at(x, image, row * width + column, c), mask)
    finish(sums, tile, bias, before, gains, after, y, width, channels, HALVED, ACTIVATION)


@triton.jit(do_not_specialize=[*SIZES, *SOURCE_SIZES, "taps_down"])
def pool_kernel(
    x,
    y,
    source_height,
    source_width,
    images,
    height,
    width,
    channels,
    taps_down,
    taps_across,
    stride,
    above,
    left,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    image, row, column, exists, c = own_tile(images, height, width, channels, ROWS, COLUMNS)
    mask = exists[:, None] & (c < channels)[None, :]
    most = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    for tap in range(taps_down * taps_across):
        # A tap outside the map repeats the edge, which is inside the window.
        down = tl.minimum(
            tl.maximum(row * stride - above + tap // taps_across, 0), source_height - 1
        )
        across = column * stride - left + tap % taps_across
        across = tl.minimum(tl.maximum(across, 0), source_width - 1)
        value = load_float(at(x, image, down * source_width + across, c), mask)
        most = tl.where((value > most) | (value != value), value, most)
    store_float(at(y, image, row * width + column, c), most, mask)


@triton.jit(do_not_specialize=["area"])
def summarise_kernel(
    x,
    scale,
    parts,  # (images, PARTS, sum and maximum of scale x, channels)
    area,
    channels,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program, c = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    scales = load_float(scale + c, c < channels)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    most = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    for first in range(tl.program_id(0) % PARTS * ROWS, area, PARTS * ROWS):
        position = first + tl.arange(0, ROWS)
        mask = (position < area)[:, None] & (c < channels)[None, :]
        value = load_float(at(x, program // PARTS, position, c), mask) * scales
        total += value  # which keeps NaN
        most = tl.where(mask & (value > most), value, most)
    tl.store(parts + 2 * program * channels + c, tl.sum(total, 0), mask=c < channels)
    tl.store(parts + (2 * program + 1) * channels + c, tl.max(most, 0), mask=c < channels)


@triton.jit(do_not_specialize=["area"])
def gate_kernel(
    parts,
    scale,
    shift,
    weight,
    bias,
    gains,
    area,
    channels,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    image, c = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    own, is_channel = parts + (2 * span(image * PARTS, PARTS) * channels)[:, None] + c, c < channels
    pooled = tl.sum(load_float(own, is_channel[None, :]), 0) / area
    pooled += tl.max(load_float(own + channels, is_channel[None, :]), 0)
    pooled += 2 * load_float(shift + c, is_channel)
    for first in range(0, channels, ROWS):
        r = first + tl.arange(0, ROWS)
        rows = load_float(weight + r[:, None] * channels + c, (r < channels)[:, None] & is_channel)
        t = tl.sum(rows * pooled[None, :], 1) + load_float(bias + r, r < channels)
        tl.store(gains + image * channels + r, tl.sigmoid(t), mask=r < channels)
