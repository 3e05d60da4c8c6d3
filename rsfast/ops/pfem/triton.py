"""Launches the PFEM gate's Triton kernels: four forward and four backward."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rsfast.ops.pfem import PARAMETERS
from rsfast.ops.pfem import triton_backward as backward
from rsfast.ops.pfem import triton_forward as forward
from rsfast.ops.replay import launch, scratch
from rsfast.ops.triton_common import ceil_div
from rsfast.ops.triton_tiles import TILE_WARPS, Tiling


class _Job(Tiling):
    """What all the launches for one map share."""

    def __init__(self, dense: Tensor, tensors: Sequence[Any]) -> None:
        super().__init__(dense)
        self.tiles = self.images * self.chunks * self.blocks
        self.parameters = tuple(p.contiguous() for p in tensors[:PARAMETERS])
        running = tensors[PARAMETERS:]
        self.fixed = sum(1 << m for m in range(3) if running[2 * m] is not None)
        # A statistic that is not read still needs a pointer.
        self.running = tuple(self.parameters[0] if t is None else t.contiguous() for t in running)

    def scratch(self, rows: int) -> Tensor:
        return scratch(self.dense, rows * self.channels * self.images)


def pfem_gate(x: Tensor, first: Tensor, second: Tensor, *rest: Any) -> None:
    *tensors, eps, y, moments, pooled, peaks = rest
    job = _Job(y, tensors)
    maps, gathered = (job.map(x), job.map(first), job.map(second)), job.scratch(8 * job.chunks)
    measured = 1 if job.fixed >> 1 == 0b11 else 3  # branches with running statistics are not read
    launch(
        forward.gather_kernel,
        job.tiles,
        maps,
        job.parameters[0],
        gathered,
        *job.sizes,
        measured,
        *job.tile,
        num_warps=TILE_WARPS,
    )
    launch(
        forward.summarise_kernel,
        job.channels,
        *(maps[0], job.parameters, job.running, tuple(eps), gathered, moments, pooled, peaks),
        *(*job.sizes, job.fixed, job.tile[0]),
    )
    launch(
        forward.activate_kernel,
        job.tiles,
        maps,
        job.parameters,
        moments,
        pooled,
        job.map(y),
        *job.sizes,
        *job.tile,
        num_warps=TILE_WARPS,
    )


def pfem_track(
    moments: Tensor, running: list[Tensor], batches: list[Tensor], momentum: float
) -> None:
    channels, strided = moments.shape[2], tuple((t, t.stride(0)) for t in running)
    programs = ceil_div(channels, forward.GATE_STEP.value)
    launch(forward.track_kernel, programs, moments, strided, tuple(batches), momentum, channels)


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
    launch(
        backward.gather_gradient_kernel,
        job.tiles,
        *inputs,
        gathered,
        *job.sizes,
        *job.tile,
        num_warps=TILE_WARPS,
    )
    launch(
        backward.through_sum_kernel,
        job.channels,
        gathered,
        moments,
        pooled,
        d_pooled,
        gradients,
        job.images,
        job.channels,
        job.chunks,
    )
    launch(
        backward.through_gate_kernel,
        job.channels,
        job.parameters[6],
        pooled,
        d_pooled,
        gradients,
        job.images,
        job.channels,
    )
    launch(
        backward.scatter_kernel,
        job.tiles,
        *(*inputs, peaks, d_pooled, gradients, tuple(map(job.map, d_maps))),
        *(*job.sizes, job.fixed, *job.tile),
        num_warps=TILE_WARPS,
    )
