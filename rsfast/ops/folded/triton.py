"""Launches the Triton kernels of a folded model."""

from typing import Any

import torch
from torch import Tensor

from rsfast.ops.attention.triton import attention
from rsfast.ops.ema.triton import ema
from rsfast.ops.folded import triton_kernels as kernels
from rsfast.ops.folded.filters import Addends, Filter, Footprint, Gate
from rsfast.ops.layout import position_stride
from rsfast.ops.replay import launch, scratch
from rsfast.ops.triton_common import ALL_REGISTERS, ceil_div, power_of_two

__all__ = ["attention", "ema"]

# Not measured. Up to this size a layer waits for memory and launches rather than for arithmetic, so
# one kernel should beat cuDNN's and a second pass.
MOST_FUSED_WEIGHTS = 9 * 128 * 256
FILLING_TILES = 2 * 132  # two for each multiprocessor of an H100
GATE_PARTS = 32


def _map(x: Tensor | None) -> Any:
    return None if x is None else (x, x.stride(0), position_stride(x))


def _finish(filter: Filter, addends: Addends, y: Tensor) -> tuple[Any, ...]:
    before, gains, after = addends
    halved = before is not None and before.shape != y.shape
    maps = (filter.bias, _map(before), gains, _map(after), _map(y))
    return (*maps, len(y), *y.shape[2:], y.shape[1], halved, filter.activation)


def _tiles(y: Tensor, rows: int, columns: int) -> int:
    return ceil_div(y[:, 0].numel(), rows) * ceil_div(y.shape[1], columns)


def _streaming_tile(y: Tensor) -> tuple[int, int]:
    columns = min(64, max(16, power_of_two(y.shape[1])))
    return 2048 // columns, columns


def convolve(x: Tensor, filter: Filter, addends: Addends, wanted: None, y: Tensor) -> None:
    if not _is_fused(x, filter):
        sums = filter.by_library(x).contiguous(memory_format=torch.channels_last)
        tile, source = _streaming_tile(y), (sums, sums[0].numel(), sums.shape[1])
        launch(kernels.finish_kernel, _tiles(y, *tile), source, *_finish(filter, addends, y), *tile)
        return
    weight = filter.prepared(
        "triton", lambda f: f.weight.permute(0, 2, 3, 1).to(f.dtype).contiguous()
    )
    inputs, columns = x.shape[1], max(16, power_of_two(y.shape[1]))
    tile = 128, min(columns, 128 if addends.before is None else 64)  # more would spill
    if _tiles(y, *tile) < FILLING_TILES:
        tile = 64, min(columns, 64)
    step = next((n for n in (64, 32, 16) if inputs % n == 0), 32)
    launch(
        kernels.convolve_kernel,
        _tiles(y, *tile),
        *(_map(x), weight, weight[0].numel(), inputs, *x.shape[2:], *filter.footprint[1:]),
        *(*_finish(filter, addends, y), *tile, step, inputs % step == 0),
        num_warps=8 if tile[0] * tile[1] > 4096 or inputs % step else 4,
        num_stages=3,
        maxnreg=ALL_REGISTERS,
    )


def _is_fused(x: Tensor, filter: Filter) -> bool:
    # In float32 and before Ampere, Triton's products lose the tensor cores.
    has_cores = not x.is_cuda or torch.cuda.get_device_capability(x.device)[0] >= 8
    is_small = filter.groups == 1 and filter.weight.numel() <= MOST_FUSED_WEIGHTS
    return has_cores and is_small and filter.dtype is not torch.float32


def gate_gains(x: Tensor, gate: Gate, gains: Tensor) -> None:
    batch, channels, height, width = x.shape
    padded = power_of_two(channels)
    parts = scratch(x, batch * GATE_PARTS * 2 * channels)
    sizes = (height * width, channels, GATE_PARTS, max(1, 2048 // padded), padded)
    launch(kernels.summarise_kernel, batch * GATE_PARTS, _map(x), gate.scale, parts, *sizes)
    launch(kernels.gate_kernel, batch, parts, *gate, gains, *sizes, maxnreg=ALL_REGISTERS)


def max_pool(x: Tensor, footprint: Footprint, y: Tensor) -> None:
    tile = _streaming_tile(y)
    sizes = (*x.shape[2:], len(y), *y.shape[2:], y.shape[1])
    launch(kernels.pool_kernel, _tiles(y, *tile), _map(x), _map(y), *sizes, *footprint[:5], *tile)


def take_images(images: Tensor, factor: float, padding: float, y: Tensor) -> None:
    if images.shape != y.shape:
        y.fill_(padding * factor)
    torch.mul(images.to(y.device), factor, out=y[:, :, : images.shape[2], : images.shape[3]])
