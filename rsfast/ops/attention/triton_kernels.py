"""Flash-style attention kernels. A program handles a block of tokens, a head and a chunk of V.

Tensors are (B, N, channels), with their strides beside them. A `part` is a head's slice of one:
(pointer, token stride, channel stride). KEYS and VALUES are a head's widths; K and V are those of
its tiles. A program owns BLOCK tokens, and visits all the tokens STEP at a time.
"""

import triton
import triton.language as tl

from rsfast.ops.triton_common import (
    LOG2_E,
    load_float,
    product,
    rounded,
    span,
    store_float,
)


@triton.jit
def locate_program(tokens, heads: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's image, head, chunk of V and first token."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, BLOCK)
    rest = program // blocks
    return rest // CHUNKS // heads, rest // CHUNKS % heads, rest % CHUNKS, program % blocks * BLOCK


@triton.jit
def part_of(tensor, strides, image, channel):
    return tensor + image * strides[0] + channel * strides[2], strides[1], strides[2]


@triton.jit
def tile_of(part, rows, tokens, width, WIDTH: tl.constexpr):
    columns = span(0, WIDTH)
    at = part[0] + rows[:, None] * part[1] + columns[None, :] * part[2]
    return at, (rows < tokens)[:, None] & (columns < width)[None, :]


@triton.jit
def load_tile(part, rows, tokens, width, WIDTH: tl.constexpr):
    at, mask = tile_of(part, rows, tokens, width, WIDTH)
    return tl.load(at, mask=mask, other=0.0)


@triton.jit
def store_tile(part, rows, tokens, width, values):
    at, mask = tile_of(part, rows, tokens, width, values.shape[1])
    store_float(at, values, mask)


@triton.jit
def softened(gap, scale):
    """exp(scale gap). Scaling after the subtraction spares large scores a rounding."""
    return tl.exp2(gap * (scale * LOG2_E))


@triton.jit
def with_centre(part, tokens, width, WIDTH: tl.constexpr):
    """Keys or values, and the (1, WIDTH) mean of the first few, which `load_centred` takes off.

    What all tokens share cancels in the softmax and in dy . v - dy . y, but leaves rounding errors
    there. In 16 bits the centre is 0, since the difference would be rounded again.
    """
    if part[0].dtype.element_ty == tl.float32:
        first = load_tile(part, span(0, 16), tokens, width, WIDTH)
        centre = tl.sum(first / tl.minimum(tokens, 16).to(tl.float32), 0)[None, :]
    else:
        centre = tl.zeros((1, 1), tl.float32)
    return part[0], part[1], part[2], centre


@triton.jit
def load_centred(part, rows, tokens, width, WIDTH: tl.constexpr):
    tile = load_tile(part, rows, tokens, width, WIDTH)
    if tile.dtype == tl.float32:
        tile -= part[3]
    return tile


@triton.jit
def value_width_of(chunk, VALUES: tl.constexpr, V: tl.constexpr):
    """A constant where it can be, so that loads vectorise."""
    return V if VALUES % V == 0 else VALUES - chunk * V


@triton.jit(do_not_specialize=["tokens"])
def forward_kernel(
    qkv,
    strides,
    y,
    y_strides,
    remainder,
    remainder_strides,
    row_stats,
    tokens,
    scale,
    heads: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNKS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    REMAINDER: tl.constexpr,
):
    image, head, chunk, first = locate_program(tokens, heads, CHUNKS, BLOCK)
    channel, width = head * VALUES + chunk * V, value_width_of(chunk, VALUES, V)
    keys = with_centre(part_of(qkv, strides, image, (heads + head) * KEYS), tokens, KEYS, K)
    values = with_centre(part_of(qkv, strides, image, 2 * heads * KEYS + channel), tokens, width, V)
    rows = span(first, BLOCK)
    q = load_tile(part_of(qkv, strides, image, head * KEYS), rows, tokens, KEYS, K)

    peak, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    output = tl.zeros((BLOCK, V), tl.float32)
    for start in range(0, tokens, STEP):
        others = span(start, STEP)
        k = load_centred(keys, others, tokens, KEYS, K)
        scores = product(q, tl.trans(k), None, PRECISION)
        scores = tl.where((others < tokens)[None, :], scores, -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = softened(scores - highest[:, None], scale), softened(peak - highest, scale)
        peak, total = highest, total * decay + tl.sum(weights, 1)
        v = load_centred(values, others, tokens, width, V)
        output = product(weights, v, output * decay[:, None], PRECISION)

    inverse = 1 / total
    output = output * inverse[:, None] + values[3]
    store_tile(part_of(y, y_strides, image, channel), rows, tokens, width, output)
    if REMAINDER:
        lost = output - rounded(output, y.dtype.element_ty).to(tl.float32)
        store_tile(part_of(remainder, remainder_strides, image, channel), rows, tokens, width, lost)
    if chunk == 0:
        stats = row_stats + (image * heads + head) * 2 * tokens + rows
        tl.store(stats, peak, mask=rows < tokens)
        tl.store(stats + tokens, inverse, mask=rows < tokens)


@triton.jit
def query_side(
    parts,
    stats,
    centre,
    rows,
    tokens,
    width,
    KEYS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    REMAINDER: tl.constexpr,
):
    """For some queries: q, dy, the row statistics, and the mean d_weight, which equals dy . y."""
    q, dy = load_tile(parts[0], rows, tokens, KEYS, K), load_tile(parts[1], rows, tokens, width, V)
    y = load_tile(parts[2], rows, tokens, width, V).to(tl.float32) - centre
    if REMAINDER:
        y += load_tile(parts[3], rows, tokens, width, V).to(tl.float32)
    peak, inverse = (
        load_float(stats + rows, rows < tokens),
        load_float(stats + tokens + rows, rows < tokens),
    )
    return q, dy, peak, inverse, tl.sum(dy.to(tl.float32) * y, 1)


@triton.jit(do_not_specialize=["tokens"])
def backward_kernel(
    dy,
    dy_strides,
    d_qkv,
    d_strides,
    d_qk,
    d_qk_strides,
    qkv,
    strides,
    y,
    y_strides,
    remainder,
    remainder_strides,
    row_stats,
    tokens,
    scale,
    heads: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNKS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    REMAINDER: tl.constexpr,
):
    """The block's gradient as keys, then as queries, so that no program adds to another's.

    q's and k's gradients are sums over V's chunks. d_qk, (B x CHUNKS, N, channels), gets the terms.
    """
    image, head, chunk, first = locate_program(tokens, heads, CHUNKS, BLOCK)
    channel, width = head * VALUES + chunk * V, value_width_of(chunk, VALUES, V)
    q_at, k_at, v_at = head * KEYS, (heads + head) * KEYS, 2 * heads * KEYS + channel
    keys = with_centre(part_of(qkv, strides, image, k_at), tokens, KEYS, K)
    values = with_centre(part_of(qkv, strides, image, v_at), tokens, width, V)
    queries = (
        part_of(qkv, strides, image, q_at),
        part_of(dy, dy_strides, image, channel),
        part_of(y, y_strides, image, channel),
        part_of(remainder, remainder_strides, image, channel),
    )
    stats = row_stats + (image * heads + head) * 2 * tokens
    rows, term = span(first, BLOCK), image * CHUNKS + chunk

    own_k = load_centred(keys, rows, tokens, KEYS, K)
    own_v = load_centred(values, rows, tokens, width, V)
    dk, dv = tl.zeros((BLOCK, K), tl.float32), tl.zeros((BLOCK, V), tl.float32)
    for start in range(0, tokens, STEP):
        q, d, peak, inverse, mean = query_side(
            queries, stats, values[3], span(start, STEP), tokens, width, KEYS, K, V, REMAINDER
        )
        scores = product(own_k, tl.trans(q), None, PRECISION)  # keys x queries
        weights = softened(scores - peak[None, :], scale) * inverse[None, :]
        dv = product(weights, d, dv, PRECISION)
        d_scores = weights * (product(own_v, tl.trans(d), None, PRECISION) - mean[None, :])
        dk = product(d_scores, q, dk, PRECISION)
    store_tile(part_of(d_qkv, d_strides, image, v_at), rows, tokens, width, dv)
    store_tile(part_of(d_qk, d_qk_strides, term, k_at), rows, tokens, KEYS, dk * scale)

    own_q, own_d, peaks, inverses, means = query_side(
        queries, stats, values[3], rows, tokens, width, KEYS, K, V, REMAINDER
    )
    dq = tl.zeros((BLOCK, K), tl.float32)
    for start in range(0, tokens, STEP):
        others = span(start, STEP)
        k = load_centred(keys, others, tokens, KEYS, K)
        v = load_centred(values, others, tokens, width, V)
        logits = product(own_q, tl.trans(k), None, PRECISION) - peaks[:, None]
        shares = (
            tl.where((others < tokens)[None, :], softened(logits, scale), 0.0) * inverses[:, None]
        )
        d_logits = shares * (product(own_d, tl.trans(v), None, PRECISION) - means[:, None])
        dq = product(d_logits, k, dq, PRECISION)
    store_tile(part_of(d_qk, d_qk_strides, term, q_at), rows, tokens, KEYS, dq * scale)
