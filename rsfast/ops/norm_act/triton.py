"""Launches the Triton kernels of batch norm and its activation."""

from typing import Any

from torch import Tensor

from rsfast.ops.norm_act import triton_kernels as kernels
from rsfast.ops.replay import launch, scratch
from rsfast.ops.triton_tiles import TILE_WARPS, Tiling

# Two for each multiprocessor of an H100. More would each have more partial sums to add up.
PROGRAMS = 264
REGISTERS = 128  # of a thread, with which two programs fit


class _Job(Tiling):
    def __init__(self, dense: Tensor) -> None:
        super().__init__(dense)
        self.parts = max(1, min(self.images * self.chunks, PROGRAMS // self.blocks))
        self.gathered = scratch(dense, self.parts * (2 * self.channels + 1))

    def launch(self, kernel: Any, *arguments: Any) -> None:
        shared = (self.parts, *self.sizes, *self.tile)
        options = {"num_warps": TILE_WARPS, "maxnreg": REGISTERS}
        launch(kernel, self.parts * self.blocks, *arguments, *shared, **options)


def norm_act(*arguments: Any) -> None:
    norm_act_into(*arguments[:-2], None, None, None, 0.0, *arguments[-2:])


def norm_act_into(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> None:
    before, after, mean, variance, eps, activation, slope = rest[:7]
    old_mean, old_variance, batches, momentum, y, moments = rest[7:]
    job = _Job(y)
    source, fixed, running = job.map(x), None, None
    if mean is None:
        job.launch(kernels.gather_kernel, source, job.gathered)
    else:
        fixed = (mean.contiguous(), variance.contiguous())
    if old_mean is not None:
        running = (old_mean, old_mean.stride(0), old_variance, old_variance.stride(0), batches)
    job.launch(
        kernels.activate_kernel,
        *(source, weight.contiguous(), bias.contiguous()),
        *(None if addend is None else job.map(addend) for addend in (before, after)),
        *(
            fixed,
            eps,
            running,
            momentum,
            job.gathered,
            job.map(y),
            moments,
            float(slope),
            activation,
        ),
    )


def norm_act_backward(dy: Tensor, x: Tensor, *rest: Any) -> None:
    weight, bias, before, moments, fixed, activation, slope, dx, d_parameters, d_before = rest
    job = _Job(dx)
    upstream, addend = job.map(dy), None
    if before is not None:
        addend = (job.map(before), job.map(d_before))
    inputs = (job.map(x), *(t.contiguous() for t in (weight, bias, moments)), job.gathered)
    job.launch(kernels.gather_gradient_kernel, upstream, *inputs, addend, float(slope), activation)
    if addend is not None:  # its gradient has been through the activation
        upstream, activation = addend[1], "identity"
    results = (job.map(dx), d_parameters)
    job.launch(kernels.scatter_kernel, upstream, *inputs, *results, fixed, float(slope), activation)
