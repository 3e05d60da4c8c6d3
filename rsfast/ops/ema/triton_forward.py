"""EMA's forward kernel. One program handles one group, in a few sweeps that stay in cache.

Values that one sweep leaves for the next go through the group's scratch, behind a barrier. A strip
table there is (H + W, k): the rows' entries, then the columns'. docs/ops.md derives the formulas.

A map is (pointer, strides).
`group` is (pointer, channel stride, row stride, column stride, H, W). `weights` is the six
parameters, then the 3x3 weight's strides over outputs, inputs and taps. K is k rounded up to a
power of two. A tile is LINES x ALONG positions: rows by columns in strip sums, else one flat run.
"""

import triton
import triton.language as tl

from rsfast.ops.triton_common import load_float, store_float


@triton.jit
def locate_group(x, groups, height, width, k: tl.constexpr, WIDE: tl.constexpr):
    """Offsets within the group take the strides' type: 64 bits if WIDE, else half the registers."""
    program, strides = tl.program_id(0).to(tl.int64), x[1]
    start = x[0] + program // groups * strides[0] + program % groups * k * strides[1]
    kind: tl.constexpr = tl.int64 if WIDE else tl.int32
    steps = tl.cast(strides[1], kind), tl.cast(strides[2], kind), tl.cast(strides[3], kind)
    return start, steps[0], steps[1], steps[2], height, width


@triton.jit
def transposed(group):
    return group[0], group[1], group[3], group[2], group[5], group[4]


@triton.jit
def pointers(group, h, w, c):
    return group[0] + (h * group[2] + w * group[3])[:, None] + c[None, :] * group[1]


@triton.jit
def flat_tile(group, start, k: tl.constexpr, K: tl.constexpr, SIZE: tl.constexpr):
    """SIZE positions from `start`: their rows, their columns, the channels, and a mask."""
    position, c = start + tl.arange(0, SIZE), tl.arange(0, K)
    h, w = position // group[5], position % group[5]
    return h, w, c, (h < group[4])[:, None] & (c < k)[None, :]


@triton.jit
def line_tile(group, lines, along, c, k: tl.constexpr):
    """(lines, positions along them, channels) of the group, and its mask."""
    inside = (lines < group[4])[:, None, None] & (along < group[5])[None, :, None]
    mask = inside & (c < k)[None, None, :]
    offsets = lines[:, None, None] * group[2] + along[None, :, None] * group[3]
    return load_float(group[0] + offsets + c[None, None, :] * group[1], mask), mask


@triton.jit
def load_strips(table, entries, c, mask, k: tl.constexpr):
    return load_float(table + entries[:, None] * k + c[None, :], mask)


@triton.jit
def both_gates(gates, group, h, w, c, mask, k: tl.constexpr):
    return load_strips(gates, h, c, mask, k) * load_strips(gates, group[4] + w, c, mask, k)


@triton.jit
def pick(values, c, index):
    return tl.sum(tl.where(c == index, values, 0.0))


@triton.jit
def mix(values, weight, in_stride, out_stride, c, k: tl.constexpr):
    """(entries, K) times a k x k matrix."""
    result = tl.zeros_like(values)
    for j in range(k):
        column = tl.sum(tl.where(c[None, :] == j, values, 0.0), 1)
        result += (
            column[:, None] * load_float(weight + j * in_stride + c * out_stride, c < k)[None, :]
        )
    return result


@triton.jit
def softmax(logits, live):
    e = tl.where(live, tl.exp(logits - tl.max(tl.where(live, logits, -float("inf")))), 0.0)
    return e / tl.sum(e)


@triton.jit
def conv_taps(weights, output, c, k: tl.constexpr):
    """One output channel's 3x3 weights, as (K, 16)."""
    tap = tl.arange(0, 16)[None, :]
    offsets = output * weights[6] + c[:, None] * weights[7] + tap * weights[8]
    return load_float(weights[4] + offsets, (c < k)[:, None] & (tap < 9))


@triton.jit
def gate_lines(
    group,
    weights,
    means,
    gates,
    k: tl.constexpr,
    K: tl.constexpr,
    LINES: tl.constexpr,
    ALONG: tl.constexpr,
):
    """Store each row's mean and gate. Returns the channels' means."""
    c = tl.arange(0, K)
    total = tl.zeros((K,), tl.float32)
    for first in range(0, group[4], LINES):
        lines = first + tl.arange(0, LINES)
        sums = tl.zeros((LINES, ALONG, K), tl.float32)
        for start in range(0, group[5], ALONG):
            sums += line_tile(group, lines, start + tl.arange(0, ALONG), c, k)[0]
        mean = tl.sum(sums, 1) / group[5]
        total += tl.sum(mean, 0)
        logits = mix(mean, weights[2], 1, k, c, k) + load_float(weights[3] + c, c < k)[None, :]
        at, mask = lines[:, None] * k + c[None, :], (lines < group[4])[:, None] & (c < k)[None, :]
        tl.store(means + at, mean, mask=mask)
        tl.store(gates + at, tl.sigmoid(logits), mask=mask)
    return total / group[4]


@triton.jit
def mean_of_taps(group, means, overall, c, k: tl.constexpr):
    """(K, 16): the mean of what each tap reads, which leaves out a row, a column or both."""
    height, width = group[4], group[5]
    tap, channel = tl.arange(0, 16)[None, :], c[:, None]
    live = (channel < k) & (tap < 9)
    h, w = tl.where(tap // 3 == 0, height - 1, 0), tl.where(tap % 3 == 0, width - 1, 0)
    skips_row, skips_column = live & (tap // 3 != 1), live & (tap % 3 != 1)
    row = load_float(means + h * k + channel, skips_row)
    column = load_float(means + (height + w) * k + channel, skips_column)
    at = channel * group[1] + h * group[2] + w * group[3]
    corner = load_float(group[0] + at, skips_row & skips_column)
    return tl.where(live, overall[:, None] - row / height - (column - corner / height) / width, 0.0)


@triton.jit
def gated_moment(
    group,
    gates,
    centre,
    SQUARED: tl.constexpr,
    k: tl.constexpr,
    K: tl.constexpr,
    SIZE: tl.constexpr,
):
    sums = tl.zeros((SIZE, K), tl.float32)
    for start in range(0, group[4] * group[5], SIZE):
        h, w, c, mask = flat_tile(group, start, k, K, SIZE)
        u = load_float(pointers(group, h, w, c), mask) * both_gates(gates, group, h, w, c, mask, k)
        deviation = tl.where(mask, u - centre[None, :], 0.0)
        sums += deviation * deviation if SQUARED else deviation
    return tl.sum(sums, 0) / (group[4] * group[5])


@triton.jit
def describe(
    group,
    weights,
    scratch,
    eps,
    k: tl.constexpr,
    K: tl.constexpr,
    LINES: tl.constexpr,
    ALONG: tl.constexpr,
):
    """Everything about a group that is smaller than a plane.

    Fills the scratch's tables: merged taps (9, k), means and gates. Returns the arguments of
    `attention_at`, what the backward pass needs besides, and the rest of the scratch.
    """
    height, width = group[4], group[5]
    merged, means = scratch, scratch + 9 * k
    gates = means + (height + width) * k
    overall = gate_lines(group, weights, means, gates, k, K, LINES, ALONG)
    gate_lines(
        transposed(group), weights, means + height * k, gates + height * k, k, K, LINES, ALONG
    )
    tl.debug_barrier()

    c, tap = tl.arange(0, K), tl.arange(0, 16)[None, :]
    live = c < k
    norm_bias, conv_bias = load_float(weights[1] + c, live), load_float(weights[5] + c, live)
    conv_mix = softmax(norm_bias, live)
    tap_means = mean_of_taps(group, means, overall, c, k)
    merged_taps, conv_means = tl.zeros((K, 16), tl.float32), conv_bias
    for output in range(k):
        taps = conv_taps(weights, output, c, k)
        merged_taps += pick(conv_mix, c, output) * taps
        conv_means += tl.where(c == output, tl.sum(tl.sum(taps * tap_means, 1)), 0.0)
    tl.store(merged + tap * k + c[:, None], merged_taps, mask=live[:, None] & (tap < 9))
    norm_mix = softmax(conv_means, live)

    # The mean, then the variance about it: activations far from zero keep their accuracy.
    corner = load_float(group[0] + c * group[1], live) * load_float(gates + c, live)
    corner *= load_float(gates + height * k + c, live)
    mean = corner + gated_moment(group, gates, corner, False, k, K, LINES * ALONG)
    variance = gated_moment(group, gates, mean, True, k, K, LINES * ALONG)
    rstd = tl.where(live, tl.rsqrt(variance + eps), 0.0)
    scale = norm_mix * load_float(weights[0] + c, live) * rstd
    constant = tl.sum(conv_mix * conv_bias + norm_mix * norm_bias)
    tl.debug_barrier()
    terms = (merged, gates, mean, scale, constant)
    return terms, (means, rstd, conv_mix, norm_mix, tap_means), gates + (height + width) * k


@triton.jit
def attention_at(group, terms, h, w, c, mask, k: tl.constexpr):
    """A flat tile of x, and sigmoid(z) at its positions."""
    merged, gates, mean, scale, constant = terms
    at = pointers(group, h, w, c)
    x = load_float(at, mask)
    z = scale[None, :] * (x * both_gates(gates, group, h, w, c, mask, k) - mean[None, :])
    for i in range(-1, 2):
        row_inside = (h + i >= 0) & (h + i < group[4])
        for j in tl.static_range(-1, 2):
            inside = row_inside & (w + j >= 0) & (w + j < group[5])
            neighbour = load_float(at + (i * group[2] + j * group[3]), mask & inside[:, None])
            z += neighbour * load_float(merged + (3 * i + j + 4) * k + c, c < k)[None, :]
    return x, tl.sigmoid(tl.sum(z, 1) + constant)


@triton.jit(do_not_specialize=["groups", "height", "width", "scratch_size"])
def forward_kernel(
    x,
    y,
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
    group = locate_group(x, groups, height, width, k, WIDE)
    output = locate_group(y, groups, height, width, k, WIDE)
    scratch += tl.program_id(0).to(tl.int64) * scratch_size * k
    terms = describe(group, weights, scratch, eps, k, K, LINES, ALONG)[0]
    for start in range(0, height * width, LINES * ALONG):
        h, w, c, mask = flat_tile(group, start, k, K, LINES * ALONG)
        values, attention = attention_at(group, terms, h, w, c, mask, k)
        store_float(pointers(output, h, w, c), values * attention[:, None], mask)
