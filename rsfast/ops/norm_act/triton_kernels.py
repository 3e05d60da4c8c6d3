"""Two kernels in each direction: one gathers sums, and one writes the result.

A block of channels has its tiles shared among `parts` programs. What they gather is (2, parts, C),
then each part's number of positions. Every program of the second kernel adds that up for itself,
which saves a launch.
"""

import triton
import triton.language as tl

from rsfast.ops.norm_act.triton_activations import activated, through_activation
from rsfast.ops.triton_common import blend, load_float, span, store_float
from rsfast.ops.triton_tiles import own_channels, pointers, tile_at

PARTS_STEP = tl.constexpr(64)
FREE = ["images", "parts"]


@triton.jit
def own_tiles(part, parts, images, area, POSITIONS: tl.constexpr):
    tiles = tl.cast(images, tl.int64) * tl.cdiv(area, POSITIONS)
    return part * tiles // parts, (part + 1) * tiles // parts


@triton.jit
def positions_in(first, last, area, POSITIONS: tl.constexpr):
    chunks = tl.cdiv(area, POSITIONS)
    count = (last // chunks - first // chunks) * area + (last % chunks - first % chunks) * POSITIONS
    return count.to(tl.float32)


@triton.jit
def record(gathered, first, second, part, parts, c, channels):
    tl.store(gathered + part * channels + c, first, mask=c < channels)
    tl.store(gathered + (parts + part) * channels + c, second, mask=c < channels)


@triton.jit
def recall(gathered, part, parts, c, channels):
    """Both quantities as (PARTS_STEP, CHANNELS), and their mask."""
    mask = (part < parts)[:, None] & (c < channels)[None, :]
    first = load_float(gathered + part[:, None] * channels + c[None, :], mask)
    return first, load_float(gathered + (parts + part[:, None]) * channels + c[None, :], mask), mask


@triton.jit(do_not_specialize=FREE)
def gather_kernel(
    x, gathered, parts, images, channels, area, POSITIONS: tl.constexpr, CHANNELS: tl.constexpr
):
    """Each part's mean, and its squares about that mean."""
    c, part = own_channels(channels, CHANNELS)
    first, last = own_tiles(part, parts, images, area, POSITIONS)
    # Summed about the first tile's mean: activations far from zero keep their accuracy.
    lead = tile_at(first, c, channels, area, POSITIONS)
    shift = tl.sum(load_float(pointers(x, lead), lead[4]), 0)
    shift /= tl.minimum(area - lead[1] * POSITIONS, POSITIONS).to(tl.float32)
    sums = tl.zeros((POSITIONS, CHANNELS), tl.float32)
    squares = tl.zeros((POSITIONS, CHANNELS), tl.float32)
    for number in range(first, last):
        tile = tile_at(number, c, channels, area, POSITIONS)
        offset = tl.where(tile[4], load_float(pointers(x, tile), tile[4]) - shift[None, :], 0.0)
        sums += offset
        squares += offset * offset
    total, count = tl.sum(sums, 0), positions_in(first, last, area, POSITIONS)
    mean = total / count
    tl.store(gathered + 2 * parts * channels + part + c, count, mask=c == 0)
    record(gathered, shift + mean, tl.sum(squares, 0) - total * mean, part, parts, c, channels)


@triton.jit
def batch_moments(gathered, parts, c, images, channels, area):
    origin = load_float(gathered + c, c < channels)
    sums, squares = tl.zeros_like(origin), tl.zeros_like(origin)
    for start in range(0, parts, PARTS_STEP):
        part = span(start, PARTS_STEP)
        means, own_squares, mask = recall(gathered, part, parts, c, channels)
        offset = tl.where(mask, means - origin[None, :], 0.0)
        moved = offset * load_float(gathered + 2 * parts * channels + part, part < parts)[:, None]
        sums += tl.sum(moved, 0)
        squares += tl.sum(own_squares + moved * offset, 0)
    count = tl.cast(images, tl.float32) * area
    variance = (squares - sums * (sums / count)) / count
    return origin + sums / count, tl.where(variance < 0, 0.0, variance)


@triton.jit(do_not_specialize=FREE)
def activate_kernel(
    x,
    weight,
    bias,
    before,
    after,
    fixed,
    eps,
    running,
    momentum,
    gathered,
    y,
    moments,
    slope,
    ACTIVATION: tl.constexpr,
    parts,
    images,
    channels,
    area,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """`fixed` is a mean and a variance. `running` is too, each with its stride, then the count."""
    c, part = own_channels(channels, CHANNELS)
    live = c < channels
    if fixed is None:
        mean, variance = batch_moments(gathered, parts, c, images, channels, area)
    else:
        mean, variance = load_float(fixed[0] + c, live), load_float(fixed[1] + c, live)
    rstd, count = 1 / tl.sqrt(variance + eps), tl.cast(images, tl.float32) * area
    if part == 0:
        unbiased = variance * count / tl.maximum(count - 1, 1.0)
        tl.store(moments + c, mean, mask=live)
        tl.store(moments + channels + c, unbiased, mask=live)
        tl.store(moments + 2 * channels + c, rstd, mask=live)
        if running is not None:
            blend(running[0] + c * running[1], mean, momentum, live)
            blend(running[2] + c * running[3], unbiased, momentum, live)
            if tl.program_id(0) == 0:
                tl.atomic_add(running[4], 1, sem="relaxed")

    scale, shift = load_float(weight + c, live) * rstd, load_float(bias + c, live)
    first, last = own_tiles(part, parts, images, area, POSITIONS)
    for done in range(last - first):  # backwards, to start on what the first kernel left in cache
        tile = tile_at(last - 1 - done, c, channels, area, POSITIONS)
        centred = load_float(pointers(x, tile), tile[4]) - mean[None, :]
        t = scale[None, :] * centred + shift[None, :]
        if before is not None:
            t += load_float(pointers(before, tile), tile[4])
        result = activated(t, slope, ACTIVATION)
        if after is not None:
            result += load_float(pointers(after, tile), tile[4])
        store_float(pointers(y, tile), result, tile[4])


@triton.jit
def norm_of(weight, bias, moments, c, channels):
    """The mean, 1 / deviation, weight / deviation and bias."""
    live = c < channels
    rstd = load_float(moments + 2 * channels + c, live)
    scale = load_float(weight + c, live) * rstd
    return load_float(moments + c, live), rstd, scale, load_float(bias + c, live)


@triton.jit
def at_norm(dy, x, addend, norm, tile, slope, ACTIVATION: tl.constexpr):
    """The gradient at the norm's output, which is 0 outside the map, and x less its mean."""
    centred = tl.where(tile[4], load_float(pointers(x, tile), tile[4]) - norm[0][None, :], 0.0)
    t = norm[2][None, :] * centred + norm[3][None, :]
    if addend is not None:
        t += load_float(pointers(addend[0], tile), tile[4])
    upstream = load_float(pointers(dy, tile), tile[4])
    return through_activation(upstream, t, slope, ACTIVATION), centred


@triton.jit(do_not_specialize=FREE)
def gather_gradient_kernel(
    dy,
    x,
    weight,
    bias,
    moments,
    gathered,
    addend,
    slope,
    ACTIVATION: tl.constexpr,
    parts,
    images,
    channels,
    area,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Each part's sums of dt, and of dt (x - mean).

    `addend` is a map that was added before the activation, and the map for its gradient.
    """
    c, part = own_channels(channels, CHANNELS)
    norm = norm_of(weight, bias, moments, c, channels)
    totals = tl.zeros((POSITIONS, CHANNELS), tl.float32)
    products = tl.zeros((POSITIONS, CHANNELS), tl.float32)
    first, last = own_tiles(part, parts, images, area, POSITIONS)
    for number in range(first, last):
        tile = tile_at(number, c, channels, area, POSITIONS)
        dt, centred = at_norm(dy, x, addend, norm, tile, slope, ACTIVATION)
        if addend is not None:
            store_float(pointers(addend[1], tile), dt, tile[4])
        totals += dt
        products += dt * centred
    record(gathered, tl.sum(totals, 0), tl.sum(products, 0), part, parts, c, channels)


@triton.jit(do_not_specialize=FREE)
def scatter_kernel(
    dy,
    x,
    weight,
    bias,
    moments,
    gathered,
    dx,
    d_parameters,
    FIXED: tl.constexpr,
    slope,
    ACTIVATION: tl.constexpr,
    parts,
    images,
    channels,
    area,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    c, part = own_channels(channels, CHANNELS)
    norm = norm_of(weight, bias, moments, c, channels)
    rstd, scale = norm[1], norm[2]
    total, product = tl.zeros_like(rstd), tl.zeros_like(rstd)
    for start in range(0, parts, PARTS_STEP):
        totals, products, _mask = recall(gathered, span(start, PARTS_STEP), parts, c, channels)
        total += tl.sum(totals, 0)
        product += tl.sum(products, 0)
    if part == 0:
        tl.store(d_parameters + c, product * rstd, mask=c < channels)
        tl.store(d_parameters + channels + c, total, mask=c < channels)

    count = tl.cast(images, tl.float32) * area
    tilt, offset = product * rstd * rstd / count, total / count
    first, last = own_tiles(part, parts, images, area, POSITIONS)
    for done in range(last - first):
        tile = tile_at(last - 1 - done, c, channels, area, POSITIONS)
        dt, centred = at_norm(dy, x, None, norm, tile, slope, ACTIVATION)
        if not FIXED:
            dt -= tilt[None, :] * centred + offset[None, :]
        store_float(pointers(dx, tile), scale[None, :] * dt, tile[4])
