"""Launches csrc/cpu/attention.cpp, which reads any strides."""

import torch
from torch import Tensor

from rsfast.ops.attention.reference import split_heads, unpack
from rsfast.ops.kernels import cpu_kernels


def attention(
    qkv: Tensor, heads: int, values: int, scale: float, keep_remainder: bool, *outputs: Tensor
) -> None:
    y, remainder, row_stats = outputs
    cpu_kernels().attention_forward(
        unpack(qkv, heads, values),
        scale,
        split_heads(y, heads),
        split_heads(remainder, heads) if keep_remainder else None,
        row_stats,
        torch.get_num_threads(),
    )


def attention_backward(
    dy: Tensor,
    qkv: Tensor,
    y: Tensor,
    remainder: Tensor | None,
    row_stats: Tensor,
    scale: float,
    d_qkv: Tensor,
) -> None:
    heads, values = row_stats.shape[1], y.shape[2]
    cpu_kernels().attention_backward(
        split_heads(dy, heads),
        unpack(qkv, heads, values),
        split_heads(y, heads),
        None if remainder is None else split_heads(remainder, heads),
        row_stats.contiguous(),
        scale,
        unpack(d_qkv, heads, values),
        torch.get_num_threads(),
    )
