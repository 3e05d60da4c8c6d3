"""Cuts (B, C, H, W) maps of either memory format into tiles, for Triton kernels that stream them.

A map is (pointer, image stride, channel stride, position stride), and `area` is H W. A tile is
POSITIONS x CHANNELS of one image, given as (image, chunk, channels, positions, mask).
"""

import triton
import triton.language as tl
from torch import Tensor

from rsfast.ops.layout import position_stride, streamable
from rsfast.ops.triton_common import ceil_div, power_of_two, span

TILE_ELEMENTS, TILE_WARPS = 4096, 8


class Tiling:
    """Of maps that have the shape and the format of `dense`."""

    def __init__(self, dense: Tensor) -> None:
        self.dense = dense
        self.images, self.channels, height, width = dense.shape
        self.sizes = (self.images, self.channels, height * width)
        tile_channels = max(8, min(32, power_of_two(self.channels)))
        self.tile = (TILE_ELEMENTS // tile_channels, tile_channels)
        self.chunks = ceil_div(height * width, self.tile[0])
        self.blocks = ceil_div(self.channels, tile_channels)

    def map(self, x: Tensor) -> tuple[Tensor, int, int, int]:
        x = streamable(x, self.dense)
        return x, x.stride(0), x.stride(1), position_stride(x)


@triton.jit
def own_channels(channels, CHANNELS: tl.constexpr):
    """Neighbouring programs take neighbouring blocks. Also gives this one's number in its block."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(channels, CHANNELS)
    return span(program % blocks * CHANNELS, CHANNELS), program // blocks


@triton.jit
def tile_at(number, c, channels, area, POSITIONS: tl.constexpr):
    """A block of channels has its tiles numbered image by image."""
    chunks = tl.cdiv(area, POSITIONS)
    image, chunk = number // chunks, number % chunks
    positions = span(chunk * POSITIONS, POSITIONS)
    return image, chunk, c, positions, (positions < area)[:, None] & (c < channels)[None, :]


@triton.jit
def locate_tile(channels, area, POSITIONS: tl.constexpr, CHANNELS: tl.constexpr):
    """For a grid that has a program for each tile."""
    c, number = own_channels(channels, CHANNELS)
    return tile_at(number, c, channels, area, POSITIONS)


@triton.jit
def pointers(map, tile):
    return map[0] + tile[0] * map[1] + tile[2][None, :] * map[2] + tile[3][:, None] * map[3]
