"""Launches the PFEM gate's Triton kernels: three forward and four backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rsfast.ops.pfem import PARAMETERS
from rsfast.ops.pfem import triton_backward as backward
from rsfast.ops.pfem import triton_forward as forward
from rsfast.ops.triton_tiles import TILE_WARPS, Tiling


class _Job(Tiling):
    """What all the launches for one map share."""

    def __init__(self, dense: Tensor, tensors: Sequence[Any]) -> None:
        super().__init__(dense)
        self.tile_grid = (self.images * self.chunks * self.blocks,)
        self.channel_grid = (self.channels,)
        self.parameters = tuple(p.contiguous() for p in tensors[:PARAMETERS])
        running = tensors[PARAMETERS:]
        self.fixed = sum(1 << m for m in range(3) if running[2 * m] is not None)
        # A statistic that is not read still needs a pointer.
        self.running = tuple(self.parameters[0] if t is None else t.contiguous() for t in running)

    def scratch(self, rows: int) -> Tensor:
        return self.dense.new_empty(rows, self.channels, self.images, dtype=torch.float32)


def pfem_gate(x: Tensor, first: Tensor, second: Tensor, *rest: Any) -> None:
    *tensors, eps, y, moments, pooled, peaks = rest
    job = _Job(y, tensors)
    maps, gathered = (job.map(x), job.map(first), job.map(second)), job.scratch(8 * job.chunks)
    measured = 1 if job.fixed >> 1 == 0b11 else 3  # branches with running statistics are not read
    forward.gather_kernel[job.tile_grid](
        maps, job.parameters[0], gathered, *job.sizes, measured, *job.tile, num_warps=TILE_WARPS
    )
    forward.summarise_kernel[job.channel_grid](
        *(maps[0], job.parameters, job.running, tuple(eps), gathered, moments, pooled, peaks),
        *(*job.sizes, job.fixed, job.tile[0]),
    )
    forward.activate_kernel[job.tile_grid](
        maps,
        job.parameters,
        moments,
        pooled,
        job.map(y),
        *job.sizes,
        *job.tile,
        num_warps=TILE_WARPS,
    )


def pfem_gate_backward(
    dy: Tensor,
    maps: list[Tensor],
    tensors: list[Tensor | None],
    saved: list[Tensor],
    *outputs: Tensor,
) -> None:
    *d_maps, gradients = outputs
    moments, pooled, peaks = (t.contiguous() for t in saved)
    job = _Job(d_maps[0], tensors)
    inputs = (job.map(dy), tuple(map(job.map, maps)), job.parameters, moments, pooled)
    gathered, d_pooled = job.scratch(4 * job.chunks), job.scratch(2)
    backward.gather_gradient_kernel[job.tile_grid](
        *inputs, gathered, *job.sizes, *job.tile, num_warps=TILE_WARPS
    )
    backward.through_sum_kernel[job.channel_grid](
        gathered, moments, pooled, d_pooled, gradients, job.images, job.channels, job.chunks
    )
    backward.through_gate_kernel[job.channel_grid](
        job.parameters[6], pooled, d_pooled, gradients, job.images, job.channels
    )
    backward.scatter_kernel[job.tile_grid](
        *(*inputs, peaks, d_pooled, gradients, tuple(map(job.map, d_maps))),
        *(*job.sizes, job.fixed, *job.tile),
        num_warps=TILE_WARPS,
    )
