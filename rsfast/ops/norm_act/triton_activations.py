"""The activations and their gradients. NaN fails every comparison, and so passes through."""

import triton
import triton.language as tl


@triton.jit
def activated(t, slope, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        t *= tl.sigmoid(t)
    elif ACTIVATION == "hardswish":
        t *= tl.where(t <= -3, 0.0, tl.where(t >= 3, 1.0, t * (1 / 6) + 0.5))
    elif ACTIVATION == "leaky_relu":
        t = tl.where(t < 0, slope * t, t)
    elif ACTIVATION == "relu":
        t = tl.where(t < 0, 0.0, t)
    elif ACTIVATION == "relu6":
        t = tl.where(t < 0, 0.0, tl.where(t > 6, 6.0, t))
    return t


@triton.jit
def through_activation(d, t, slope, ACTIVATION: tl.constexpr):
    """The gradient at the input t, from that at the output."""
    if ACTIVATION == "silu":
        s = tl.sigmoid(t)
        d = d * s * (1 + t * (1 - s))
    elif ACTIVATION == "hardswish":
        d = tl.where(t <= -3, 0.0, tl.where(t >= 3, d, d * (t * (1 / 3) + 0.5)))
    elif ACTIVATION == "leaky_relu":
        d = tl.where(t <= 0, slope * d, d)
    elif ACTIVATION == "relu":
        d = tl.where(t <= 0, 0.0, d)
    elif ACTIVATION == "relu6":
        d = tl.where((t <= 0) | (t >= 6), 0.0, d)
    return d
