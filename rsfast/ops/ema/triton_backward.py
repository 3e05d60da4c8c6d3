"""EMA's backward kernel. It describes the group again; triton_forward.py has the conventions."""

import triton
import triton.language as tl

from rsfast.ops.ema.triton_forward import (
    attention_at,
    both_gates,
    conv_taps,
    describe,
    flat_tile,
    line_tile,
    load_strips,
    locate_group,
    mix,
    pick,
    pointers,
    transposed,
)
from rsfast.ops.triton_common import load_float, span, store_float

ROWS, COLUMNS = tl.constexpr(256), tl.constexpr(8)


@triton.jit
def through_attention(
    group, upstream, terms, attention, dz, k: tl.constexpr, K: tl.constexpr, SIZE: tl.constexpr
):
    """Store the planes sigmoid(z) and dz. Returns the sum of dz."""
    area = group[4] * group[5]
    total = tl.zeros((SIZE,), tl.float32)
    for start in range(0, area, SIZE):
        h, w, c, mask = flat_tile(group, start, k, K, SIZE)
        x, s = attention_at(group, terms, h, w, c, mask, k)
        d = tl.sum(x * load_float(pointers(upstream, h, w, c), mask), 1) * s * (1 - s)
        position = start + tl.arange(0, SIZE)
        tl.store(attention + position, s, mask=position < area)
        tl.store(dz + position, d, mask=position < area)
        total += d
    return tl.sum(total)


@triton.jit
def dz_of_reader(dz, group, h, w, tap):
    """dz at the position whose `tap` reads (h, w), and whether there is such a position."""
    row, column = h + 1 - tap // 3, w + 1 - tap % 3
    inside = (h < group[4]) & (row >= 0) & (row < group[4]) & (column >= 0) & (column < group[5])
    return load_float(dz + row * group[5] + column, inside), inside


@triton.jit
def correlate(group, gates, mean, dz, k: tl.constexpr, K: tl.constexpr, SIZE: tl.constexpr):
    """Sums of dz against what each tap reads, (K, 16), and against the centred gated map."""
    of_taps, of_gated = tl.zeros((K, 16), tl.float32), tl.zeros((K,), tl.float32)
    for start in range(0, group[4] * group[5], SIZE):
        h, w, c, mask = flat_tile(group, start, k, K, SIZE)
        x = load_float(pointers(group, h, w, c), mask)
        deviation = x * both_gates(gates, group, h, w, c, mask, k) - mean[None, :]
        of_gated += tl.sum(deviation * dz_of_reader(dz, group, h, w, 4)[0][:, None], 0)
        for tap in range(9):
            sums = tl.sum(x * dz_of_reader(dz, group, h, w, tap)[0][:, None], 0)
            of_taps += tl.where(tl.arange(0, 16)[None, :] == tap, sums[:, None], 0.0)
    return of_taps, of_gated


@triton.jit
def through_gates(
    group,
    weights,
    own_gates,
    other_gates,
    dz,
    dz_strides,
    norm,
    d_logits,
    d_means,
    k: tl.constexpr,
    K: tl.constexpr,
    LINES: tl.constexpr,
    ALONG: tl.constexpr,
):
    """Store the gradient of each row's gate logits, and what its mean passes to each position."""
    mean, of_dz, of_deviation, constant = norm
    c = tl.arange(0, K)
    for first in range(0, group[4], LINES):
        lines = first + tl.arange(0, LINES)
        live = (lines < group[4])[:, None] & (c < k)[None, :]
        gate = load_strips(own_gates, lines, c, live, k)
        sums = tl.zeros((LINES, ALONG, K), tl.float32)
        for start in range(0, group[5], ALONG):
            along = start + tl.arange(0, ALONG)
            other = load_strips(
                other_gates, along, c, (along < group[5])[:, None] & (c < k)[None, :], k
            )
            u = line_tile(group, lines, along, c, k)[0] * gate[:, None, :] * other[None, :, :]
            at = lines[:, None] * dz_strides[0] + along[None, :] * dz_strides[1]
            d = load_float(dz + at, (lines < group[4])[:, None] & (along < group[5])[None, :])
            du = of_deviation[None, None, :] * (u - mean[None, None, :]) + constant[None, None, :]
            sums += u * (du + of_dz[None, None, :] * d[:, :, None])
        d_logit = tl.sum(sums, 1) * (1 - gate)
        entries = lines[:, None] * k + c[None, :]
        tl.store(d_logits + entries, d_logit, mask=live)
        tl.store(d_means + entries, mix(d_logit, weights[2], k, 1, c, k) / group[5], mask=live)


@triton.jit
def strip_gradients(
    means, d_logits, count, d_weight, d_bias, k: tl.constexpr, K: tl.constexpr, SIZE: tl.constexpr
):
    c = tl.arange(0, K)
    for output in range(k):
        of_weight, of_bias = tl.zeros((SIZE, K), tl.float32), tl.zeros((SIZE,), tl.float32)
        for start in range(0, count, SIZE):
            entries = start + tl.arange(0, SIZE)
            d = load_float(d_logits + entries * k + output, entries < count)
            mask = (entries < count)[:, None] & (c < k)[None, :]
            of_weight += d[:, None] * load_strips(means, entries, c, mask, k)
            of_bias += d
        tl.store(d_weight + output * k + c, tl.sum(of_weight, 0), mask=c < k)
        tl.store(d_bias + output, tl.sum(of_bias))


@triton.jit
def through_mixes(
    weights,
    conv_mix,
    norm_mix,
    tap_means,
    d_merged,
    correlation,
    dz_total,
    gradients,
    k: tl.constexpr,
    K: tl.constexpr,
):
    """Store the norm's and the 3x3 convolution's gradients. Returns that of the tap means."""
    c, tap = tl.arange(0, K), tl.arange(0, 16)[None, :]
    live = c < k
    d_conv_weight = gradients + k * k + 3 * k
    d_mix = (
        load_float(weights[0] + c, live) * correlation + load_float(weights[1] + c, live) * dz_total
    )
    d_conv_means = norm_mix * (d_mix - tl.sum(norm_mix * d_mix))
    d_conv_mix = load_float(weights[5] + c, live) * dz_total
    d_tap_means = tl.zeros((K, 16), tl.float32)
    for output in range(k):
        taps, d_mean = conv_taps(weights, output, c, k), pick(d_conv_means, c, output)
        d_tap_means += d_mean * taps
        d_conv_mix += tl.where(c == output, tl.sum(tl.sum(taps * d_merged, 1)), 0.0)
        d_taps = d_mean * tap_means + pick(conv_mix, c, output) * d_merged
        tl.store(
            d_conv_weight + (output * k + c[:, None]) * 9 + tap,
            d_taps,
            mask=live[:, None] & (tap < 9),
        )
    through_softmax = conv_mix * (d_conv_mix - tl.sum(conv_mix * d_conv_mix))
    tl.store(gradients + c, norm_mix * correlation, mask=live)
    tl.store(gradients + k + c, norm_mix * dz_total + through_softmax, mask=live)
    tl.store(d_conv_weight + 9 * k * k + c, d_conv_means + conv_mix * dz_total, mask=live)
    return d_tap_means


@triton.jit(do_not_specialize=["groups", "height", "width", "scratch_size"])
def backward_kernel(
    x,
    dy,
    dx,
    gradients,
    weights,
    scratch,
    scratch_size,
    groups,
    height,
    width,
    eps,
    k: tl.constexpr,
    K: tl.constexpr,
    LINES: tl.constexpr,
    ALONG: tl.constexpr,
    WIDE: tl.constexpr,
):
    """`gradients` gets one row of parameter gradients for each group."""
    SIZE: tl.constexpr = LINES * ALONG
    group = locate_group(x, groups, height, width, k, WIDE)
    upstream = locate_group(dy, groups, height, width, k, WIDE)
    output = locate_group(dx, groups, height, width, k, WIDE)
    program, area, strip = tl.program_id(0).to(tl.int64), height * width, (height + width) * k
    gradients += program * (10 * k * k + 4 * k)
    terms, details, d_taps = describe(
        group, weights, scratch + program * scratch_size * k, eps, k, K, LINES, ALONG
    )
    merged, gates, mean, scale, _constant = terms
    means, rstd, conv_mix, norm_mix, tap_means = details
    d_logits = d_taps + 9 * k
    d_means = d_logits + strip
    attention = d_means + strip
    dz = attention + area

    dz_total = through_attention(group, upstream, terms, attention, dz, k, K, SIZE)
    tl.debug_barrier()
    d_merged, correlation = correlate(group, gates, mean, dz, k, K, SIZE)
    correlation *= rstd
    d_tap_means = through_mixes(
        weights, conv_mix, norm_mix, tap_means, d_merged, correlation, dz_total, gradients, k, K
    )
    channels, taps = tl.arange(0, K)[:, None], tl.arange(0, 16)[None, :]
    tl.store(d_taps + taps * k + channels, d_tap_means / area, mask=(channels < k) & (taps < 9))

    # Through the norm: du = scale * dz + of_deviation * (u - mean) + constant.
    of_deviation, constant = -scale * rstd * correlation / area, -scale * dz_total / area
    norm, columns = (mean, scale, of_deviation, constant), height * k
    through_gates(
        group,
        weights,
        gates,
        gates + columns,
        dz,
        (width, 1),
        norm,
        d_logits,
        d_means,
        k,
        K,
        LINES,
        ALONG,
    )
    through_gates(
        transposed(group),
        weights,
        gates + columns,
        gates,
        dz,
        (1, width),
        norm,
        d_logits + columns,
        d_means + columns,
        k,
        K,
        LINES,
        ALONG,
    )
    tl.debug_barrier()
    strip_gradients(
        means, d_logits, height + width, gradients + 2 * k, gradients + 2 * k + k * k, k, K, SIZE
    )

    for start in range(0, area, SIZE):
        h, w, c, mask = flat_tile(group, start, k, K, SIZE)
        gate = both_gates(gates, group, h, w, c, mask, k)
        u = load_float(pointers(group, h, w, c), mask) * gate
        du = of_deviation[None, :] * (u - mean[None, :]) + constant[None, :]
        total = gate * (du + scale[None, :] * dz_of_reader(dz, group, h, w, 4)[0][:, None])
        s = load_float(attention + h * width + w, h < height)
        total += load_float(pointers(upstream, h, w, c), mask) * s[:, None]
        total += load_strips(d_means, h, c, mask, k) + load_strips(d_means, height + w, c, mask, k)
        for tap in range(9):
            d, is_read = dz_of_reader(dz, group, h, w, tap)
            total += d[:, None] * load_float(merged + tap * k + c, c < k)[None, :]
            total += tl.where(
                is_read[:, None], load_float(d_taps + tap * k + c, c < k)[None, :], 0.0
            )
        store_float(pointers(output, h, w, c), total, mask)


@triton.jit(do_not_specialize=["rows"])
def sum_rows_kernel(table, sums, rows, columns):
    column = span(tl.program_id(0) * COLUMNS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rows, ROWS):
        row = span(first, ROWS)[:, None]
        total += load_float(table + row * columns + column, (row < rows) & (column < columns))
    tl.store(sums + column, tl.sum(total, 0), mask=column < columns)
