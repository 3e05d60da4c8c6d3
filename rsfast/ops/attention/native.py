"""Launches csrc/cpu/attention.cpp, which reads any strides."""

import torch
from torch import Tensor

from rsfast.ops.attention.reference import split_heads, unpack
from rsfast.ops.kernels import cpu_kernels


def attention(
    qkv: Tensor, heads: int, value_channels: int, scale: float, y: Tensor, row_stats: Tensor
) -> None:
    cpu_kernels().attention_forward(
        unpack(qkv, heads, value_channels),
        scale,
        split_heads(y, heads),
        row_stats,
        torch.get_num_threads(),
    )


def attention_backward(
    dy: Tensor, qkv: Tensor, y: Tensor, row_stats: Tensor, scale: float, d_qkv: Tensor
) -> None:
    heads, value_channels = row_stats.shape[1], y.shape[2]
    cpu_kernels().attention_backward(
        split_heads(dy, heads),
        unpack(qkv, heads, value_channels),
        split_heads(y, heads),
        row_stats.contiguous(),
        scale,
        unpack(d_qkv, heads, value_channels),
        torch.get_num_threads(),
    )
