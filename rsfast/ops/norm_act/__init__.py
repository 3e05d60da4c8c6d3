"""Batch norm, an activation and an optional residual in one op, which does not save its result.

The operators take the residual as `before` or `after` the activation, and the norm's fixed mean and
variance, or None where it uses the batch's. Besides y, the forward one returns moments (3, C):
mean, unbiased variance and 1 / deviation.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.ops.backend import use_kernel
from rsfast.ops.checks import check_map, check_tensors, is_plain
from rsfast.ops.concatenation import Slot
from rsfast.ops.layout import empty_map
from rsfast.ops.norm_act import reference
from rsfast.ops.norm_act.activations import FUNCTIONS, activate
from rsfast.ops.norm_act.small_maps import normalise
from rsfast.ops.operator import Operator, Tensors, differentiable, split_gradients
from rsfast.ops.overhead import is_too_small_for_norm
from rsfast.ops.running_statistics import fixed_statistics, update_running_statistics


def norm_act(
    x: Tensor,
    norm: nn.BatchNorm2d,
    residual: Tensor | None = None,
    *,
    activation: str = "silu",
    slope: float = 0.01,
    residual_first: bool = False,
    into: Slot | None = None,
) -> Tensor:
    """activation(norm(x)) + residual, or activation(norm(x) + residual) if `residual_first`.

    All are (B, C, H, W). `slope` is that of "leaky_relu". Running statistics are updated as if the
    norm had been called. `into` is for rsfast's blocks.
    """
    if activation not in FUNCTIONS:
        raise ValueError(f"activation must be one of {', '.join(FUNCTIONS)}, not {activation!r}.")
    before, after = (residual, None) if residual_first else (None, residual)
    if residual is not None:
        check_tensors("A batch norm", x, [residual], [x.shape])
        if residual.dtype is not x.dtype:
            first = "identity" if residual_first else activation
            y = norm_act(x, norm, activation=first, slope=slope) + residual
            return activate(y, activation, slope) if residual_first else y
    tensors: list[Any] = (
        [norm.weight, norm.bias] if is_plain(norm, nn.BatchNorm2d) else [None, None]
    )
    if plain := tensors[0] is not None and tensors[1] is not None:
        buffers, c = (
            [norm.running_mean, norm.running_var, norm.num_batches_tracked],
            norm.num_features,
        )
        check_map("A batch norm", x, c)
        check_tensors("A batch norm", x, tensors + buffers, [(c,)] * 4 + [()])
        if is_too_small_for_norm(x, activation, norm.training):
            return reference.norm_act(x, partial(normalise, norm), before, after, activation, slope)
    if not use_kernel(x, "triton", plain):
        return reference.norm_act(x, norm, before, after, activation, slope)

    statistics = fixed_statistics(norm, x)
    arguments = (x, *tensors, before, after, *statistics, norm.eps, activation, slope)
    tracks = norm.training and norm.track_running_stats
    if torch.compiler.is_compiling() or (tracks and norm.momentum is None):
        y, moments = _fused(*arguments)
        update_running_statistics([norm], moments[:, None])
        return y

    def run(*arguments: Any) -> Tensors:
        y = (into or empty_map)(x)
        running = (*buffers, norm.momentum) if tracks else (None, None, None, 0.0)
        return y, _in_place(*arguments, *running, y)

    return _fused(*arguments, run=run)[0]


def _allocate_moments(x: Tensor, *_: Any) -> Tensors:
    return (x.new_empty(3, x.shape[1], dtype=torch.float32),)


def _allocate(x: Tensor, *_: Any) -> Tensors:
    return empty_map(x), *_allocate_moments(x)


def _allocate_gradients(dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensors:
    d_parameters = x.new_empty(2 * x.shape[1], dtype=torch.float32)
    return empty_map(x), d_parameters, x.new_empty(0) if rest[0] is None else empty_map(x)


def _gradients(needed: Sequence[bool], dy: Tensor, x: Tensor, *rest: Any) -> list[Tensor | None]:
    weight, bias, before, _after, mean, _variance, moments, _eps, *activation = rest
    dx, d_parameters, d_before = _backward(
        dy, x, weight, bias, before, moments, mean is not None, *activation
    )
    return [dx, *split_gradients(d_parameters, (weight, bias)), d_before if needed[3] else None]


def _unfused(x: Tensor, *rest: Any) -> Tensor:
    weight, bias, before, after, mean, variance, eps, *activation = rest
    options = {"weight": weight, "bias": bias, "training": mean is None, "eps": eps}
    norm = partial(F.batch_norm, running_mean=mean, running_var=variance, **options)
    return reference.norm_act(x, norm, before, after, *activation)


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor bias, Tensor? before, Tensor? after, Tensor? mean,"
    " Tensor? variance, float eps, str activation, float slope"
)
_forward = Operator(__name__, f"norm_act({_ARGUMENTS}) -> (Tensor, Tensor)", _allocate)
# Eager code's form: it fills the caller's y, and updates the statistics with no further launch.
_in_place = Operator(
    __name__,
    f"norm_act_into({_ARGUMENTS}, Tensor(a!)? running_mean, Tensor(b!)? running_variance,"
    " Tensor(c!)? batches, float momentum, Tensor(d!) y) -> Tensor",
    _allocate_moments,
)
_backward = Operator(
    __name__,
    "norm_act_backward(Tensor dy, Tensor x, Tensor weight, Tensor bias, Tensor? before,"
    " Tensor moments, bool fixed, str activation, float slope) -> (Tensor, Tensor, Tensor)",
    _allocate_gradients,
)
_fused = differentiable(_forward, _gradients, _unfused, addend=4)
