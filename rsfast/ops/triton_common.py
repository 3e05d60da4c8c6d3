"""What the Triton kernels share."""

import triton
import triton.language as tl

# Without a stated limit, ptxas spills a few registers to fit one more block on a multiprocessor.
ALL_REGISTERS = 255
LOG2_E = tl.constexpr(1.4426950408889634)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def ceil_div(count: int, step: int) -> int:
    """As triton.cdiv, whose wrapper costs microseconds a call."""
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@triton.jit
def probe():
    """Launching this shows that the compiler, the driver and the GPU work together."""
    pass


@triton.jit
def load_float(pointer, mask):
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def rounded(value, dtype: tl.constexpr):
    """float32 to `dtype`, to nearest even. The interpreter would truncate to bfloat16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def product(a, b, total, PRECISION: tl.constexpr):
    """total + a b, in the precision of b."""
    if a.dtype != b.dtype:
        a = rounded(a, b.dtype)
    if INTERPRETED:  # it cannot multiply bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def store_float(pointer, value, mask):
    tl.store(pointer, rounded(value, pointer.dtype.element_ty), mask=mask)


@triton.jit
def blend(running, value, momentum, mask):
    store_float(running, load_float(running, mask) * (1 - momentum) + value * momentum, mask)


@triton.jit
def span(start, SIZE: tl.constexpr):
    """64-bit indices, so that offsets made from them cannot overflow."""
    return start + tl.arange(0, SIZE).to(tl.int64)
