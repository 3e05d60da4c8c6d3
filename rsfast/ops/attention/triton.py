"""Launches the Triton attention kernels: one forward and one backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.attention.triton_kernels import backward_kernel, forward_kernel
from rsfast.ops.replay import do_not_record, launch
from rsfast.ops.triton_common import ALL_REGISTERS, ceil_div, power_of_two


def _chunk_width(qkv: Tensor) -> int:
    """V is cut into chunks this wide. More would overflow the registers and shared memory."""
    return 256 // qkv.element_size()


def attention(
    qkv: Tensor, heads: int, values: int, scale: float, keep_remainder: bool, *outputs: Tensor
) -> None:
    y, remainder, row_stats = outputs
    _launch(forward_kernel, (), qkv, y, remainder if keep_remainder else None, row_stats, scale)


def attention_backward(
    dy: Tensor,
    qkv: Tensor,
    y: Tensor,
    remainder: Tensor | None,
    row_stats: Tensor,
    scale: float,
    d_qkv: Tensor,
) -> None:
    batch, tokens, channels = qkv.shape
    chunks = ceil_div(y.shape[2] // row_stats.shape[1], _chunk_width(qkv))
    d_qk, qk_channels = d_qkv, channels - y.shape[2]
    if chunks > 1:
        d_qk = qkv.new_empty(batch * chunks, tokens, qk_channels, dtype=torch.float32)
    own = (dy, dy.stride(), d_qkv, d_qkv.stride(), d_qk, d_qk.stride())
    _launch(backward_kernel, own, qkv, y, remainder, row_stats.contiguous(), scale)
    if chunks > 1:
        d_qkv[:, :, :qk_channels] = d_qk.unflatten(0, (batch, chunks)).sum(1)


def _launch(
    kernel: Any,
    own_arguments: Sequence[Any],
    qkv: Tensor,
    y: Tensor,
    remainder: Tensor | None,
    row_stats: Tensor,
    scale: float,
) -> None:
    batch, heads, _, tokens = row_stats.shape
    values = y.shape[2] // heads
    keys = (qkv.shape[2] // heads - values) // 2
    chunks = ceil_div(values, _chunk_width(qkv))
    key_tile = max(16, power_of_two(keys))
    value_tile = max(16, min(power_of_two(values), _chunk_width(qkv)))
    full_precision = qkv.dtype is torch.float32
    tf32 = full_precision and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if full_precision:
        do_not_record()
    block, step, warps, stages = _tiles(
        key_tile + value_tile, full_precision, kernel is backward_kernel
    )
    rest = y if remainder is None else remainder
    launch(
        kernel,
        batch * heads * chunks * ceil_div(tokens, block),
        *own_arguments,
        *(qkv, qkv.stride(), y, y.stride(), rest, rest.stride(), row_stats, tokens, scale),
        *(heads, keys, values, chunks, key_tile, value_tile, block, step),
        "tf32" if tf32 else "ieee",
        remainder is not None,
        num_warps=warps,
        num_stages=stages,
        maxnreg=ALL_REGISTERS,
    )


def _tiles(width: int, full_precision: bool, backward: bool) -> tuple[int, int, int, int]:
    """Block, step, warps and stages that fit sm_86's registers and 99 KB of shared memory."""
    if full_precision:
        return (32, 16, 8, 1) if width <= 128 else (16, 16, 8, 1)
    if width <= 128:
        return (64, 32, 4, 2) if backward else (64, 64, 4, 2)
    return (32, 32, 8, 1) if backward else (64, 32, 8, 1)
