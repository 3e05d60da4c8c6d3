"""Flash-style attention over packed q, k and v. The kernels never hold the score matrix."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.ops.attention import reference
from rsfast.ops.backend import use_kernel
from rsfast.ops.checks import autocast_dtype, check_map, check_tensors, is_plain
from rsfast.ops.devices import HAS_AMX
from rsfast.ops.layout import memory_format
from rsfast.ops.operator import Operator, Tensors, differentiable

WIDEST_TRITON_KEY = 256  # wider heads do not fit in shared memory
# SDPA uses AMX, and the kernel does not.


def attention(
    qkv: Tensor, heads: int, *, value_channels: int | None = None, scale: float | None = None
) -> Tensor:
    """softmax(scale q k^T) v for each head. (B, N, 2 K + V) -> (B, N, V).

    The channels hold q, k and v in that order, each split into contiguous heads. V is
    `value_channels`, by default equal to K. `scale` defaults to 1 / sqrt(K / heads).
    """
    if qkv.dim() != 3:
        raise ValueError(f"Attention expects a (B, N, channels) tensor, not {tuple(qkv.shape)}.")
    if not qkv.is_floating_point():
        raise TypeError(f"Attention expects a floating-point tensor, not {qkv.dtype}.")
    channels = qkv.shape[2]
    values = channels // 3 if value_channels is None else value_channels
    keys = (channels - values) // 2
    fits = min(heads, keys, values) > 0 and 2 * keys + values == channels
    if not fits or keys % heads or values % heads or (value_channels is None and keys != values):
        raise ValueError(
            f"{channels} channels do not split into q, k and {values} channels of v "
            f"with {heads} heads each."
        )
    scale = (keys // heads) ** -0.5 if scale is None else scale
    if not scale > 0:
        raise ValueError(f"The scale must be positive, not {scale}.")
    if (low_precision := autocast_dtype(qkv)) is not None:
        qkv = qkv.to(low_precision)
    if not use_kernel(qkv, "triton"):
        return reference.attention(qkv, heads, values, scale)
    if _sdpa_is_better(qkv, keys // heads, values // heads):
        q, k, v = reference.unpack(qkv.contiguous(), heads, values)
        return reference.merge_heads(F.scaled_dot_product_attention(q, k, v, scale=scale))
    keep_remainder = (
        qkv.dtype is not torch.float32 and qkv.requires_grad and torch.is_grad_enabled()
    )
    return _fused(qkv, heads, values, scale, keep_remainder)[0]


def self_attention(x: Tensor, heads: int, qkv: nn.Linear, proj: nn.Linear) -> Tensor:
    """proj(attention(qkv(x))) with a map's positions as tokens. (B, C, H, W) -> (B, C, H, W).

    The result keeps x's memory format.
    """
    if is_plain(qkv, nn.Linear):
        check_map("MHSA", x, qkv.in_features)
        check_tensors("MHSA", x, [qkv.weight], [(qkv.out_features, qkv.in_features)])
    y = _project(attention(_project(x.flatten(2).transpose(1, 2), qkv), heads), proj)
    y = y.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
    return y.contiguous(memory_format=memory_format(x))


def _project(tokens: Tensor, layer: nn.Linear) -> Tensor:
    """layer(tokens). For large float32 products on a CPU, a 1x1 convolution is twice as fast."""
    if (
        tokens.is_cpu
        and tokens.dtype is torch.float32
        and autocast_dtype(tokens) is None
        and is_plain(layer, nn.Linear)
        and use_kernel(tokens, "triton")
        and layer.in_features >= 64
        and tokens.numel() * layer.out_features >= 16_000_000
    ):
        columns = tokens.unsqueeze(1).permute(0, 3, 1, 2)  # (B, C, 1, N)
        y = F.conv2d(columns, layer.weight[:, :, None, None], layer.bias)
        return y.squeeze(2).transpose(1, 2)
    return layer(tokens)


def _sdpa_is_better(qkv: Tensor, key_width: int, value_width: int) -> bool:
    if qkv.is_cuda:
        # Before Ampere, Triton's products lose the tensor cores.
        return key_width > WIDEST_TRITON_KEY or torch.cuda.get_device_capability(qkv.device)[0] < 8
    if key_width != value_width:  # on a CPU, SDPA would hold the whole score matrix
        return False
    few_tokens = qkv.shape[0] * qkv.shape[1] < 48 and not qkv.requires_grad
    return few_tokens or (HAS_AMX and qkv.dtype is torch.bfloat16)


def _empty_tokens(like: Tensor, channels: int) -> Tensor:
    """(B, N, channels), with channels or tokens adjacent in memory as they are in `like`."""
    batch, tokens, _ = like.shape
    if like.stride(2) == 1:
        return like.new_empty(batch, tokens, channels)
    return like.new_empty_strided((batch, tokens, channels), (tokens * channels, 1, tokens))


def _allocate(qkv: Tensor, heads: int, values: int, scale: float, keep_remainder: bool) -> Tensors:
    """y, what rounding to 16 bits took from it, and each query's top score and 1 / total weight.

    The backward pass subtracts dy . y from nearly equal numbers. With a rounded y alone, gradients
    can be three times less accurate than eager PyTorch's.
    """
    remainder = _empty_tokens(qkv, values) if keep_remainder else qkv.new_empty(0)
    row_stats = qkv.new_empty(qkv.shape[0], heads, 2, qkv.shape[1], dtype=torch.float32)
    return _empty_tokens(qkv, values), remainder, row_stats


def _allocate_gradient(dy: Tensor, qkv: Tensor, *_: Any) -> Tensors:
    return (_empty_tokens(qkv, qkv.shape[2]),)


def _gradients(needed: Sequence[bool], dy: Tensor, *rest: Any) -> list[Tensor]:
    qkv, y, remainder, row_stats, _heads, _values, scale, has_remainder = rest
    return [_backward(dy, qkv, y, remainder if has_remainder else None, row_stats, scale)]


def _unfused(qkv: Tensor, heads: int, values: int, scale: float, keep_remainder: bool) -> Tensor:
    return reference.attention(qkv, heads, values, scale)


_forward = Operator(
    __name__,
    "attention(Tensor qkv, int heads, SymInt value_channels, float scale, bool keep_remainder)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate,
)
_backward = Operator(
    __name__,
    "attention_backward(Tensor dy, Tensor qkv, Tensor y, Tensor? remainder, Tensor row_stats,"
    " float scale) -> Tensor",
    _allocate_gradient,
)
_fused = differentiable(_forward, _gradients, _unfused, saves_result=True)
