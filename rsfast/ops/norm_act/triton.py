"""Launches the Triton kernels of batch norm and SiLU."""

from typing import Any

import torch
from torch import Tensor

from rsfast.ops.norm_act import triton_kernels as kernels
from rsfast.ops.triton_tiles import TILE_WARPS, Tiling

# Two for each multiprocessor of an H100. More would each have more partial sums to add up.
PROGRAMS = 264


class _Job(Tiling):
    def __init__(self, dense: Tensor) -> None:
        super().__init__(dense)
        self.parts = max(1, min(self.images * self.chunks, PROGRAMS // self.blocks))
        self.gathered = dense.new_empty(2, self.parts, self.channels, dtype=torch.float32)

    def launch(self, kernel: Any, *arguments: Any) -> None:
        grid = (self.parts * self.blocks,)
        kernel[grid](*arguments, self.parts, *self.sizes, *self.tile, num_warps=TILE_WARPS)


def norm_act(*arguments: Any) -> None:
    norm_act_into(*arguments[:-2], None, None, None, 0.0, *arguments[-2:])


def norm_act_into(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> None:
    residual, mean, variance, eps, old_mean, old_variance, batches, momentum, y, moments = rest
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
        None if residual is None else job.map(residual),
        *(fixed, eps, running, momentum, job.gathered, job.map(y), moments),
    )


def norm_act_backward(dy: Tensor, x: Tensor, *rest: Any) -> None:
    *tensors, fixed, dx, d_parameters = rest
    job = _Job(dx)
    inputs = (job.map(dy), job.map(x), *(t.contiguous() for t in tensors), job.gathered)
    job.launch(kernels.gather_gradient_kernel, *inputs)
    job.launch(kernels.scatter_kernel, *inputs, job.map(dx), d_parameters, fixed)
