"""Launches csrc/cpu/folded_*.cpp, and packs the weights for them."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rsfast.ops import kernels
from rsfast.ops.attention.native import attention
from rsfast.ops.devices import HAS_AMX
from rsfast.ops.ema.native import ema
from rsfast.ops.folded.filters import Addends, Filter, Footprint, Gate
from rsfast.ops.kernels import cpu_kernels
from rsfast.ops.norm_act.activations import shape_of

__all__ = ["attention", "ema"]

TILE = 4  # kSide of csrc/cpu/winograd.h
# Winograd's weights are four times as large, so a map needs the pixels to pay them.
LEAST_WINOGRAD_PIXELS, LEAST_WINOGRAD_INPUTS = 150, 8


def convolve(x: Tensor, filter: Filter, addends: Addends, wanted: Tensor | None, y: Tensor) -> None:
    """With `wanted`, as `flag_tiles` fills it, the other tiles of y may be left as they are."""
    native, threads, build = cpu_kernels(), torch.get_num_threads(), kernels.instruction_set()
    bias = filter.prepared(("bias", build), lambda f: _in_whole_vectors(f.bias))
    finish = (bias, *addends, shape_of(filter.activation, 0.0))
    method = _method(x, filter)
    if method == "library":
        kernels.extension().defer(
            lambda: native.finish_map(filter.by_library(x), finish, y, threads)
        )
        return
    pack = partial(_pack_direct, dtype=x.dtype) if method == "direct" else _PACKERS[method]
    packed = filter.prepared((method, build, x.dtype if method == "direct" else None), pack)
    getattr(native, f"folded_{method}")(x, packed, filter.footprint, finish, wanted, y, threads)


def _method(x: Tensor, filter: Filter) -> str:
    """It does not depend on the batch, so neither does an image's result."""
    (_, inputs, height, width), outputs = x.shape, len(filter.weight)
    if x.dtype is torch.float16:
        return "library"
    if filter.groups > 1:
        return "depthwise" if filter.groups == inputs == outputs else "library"
    if x.dtype is torch.bfloat16 and HAS_AMX and inputs * filter.weight[0, 0].numel() >= 1024:
        return "library"  # which has AMX
    is_large = height * width >= LEAST_WINOGRAD_PIXELS and inputs >= LEAST_WINOGRAD_INPUTS
    if is_large and filter.footprint == Footprint(3, 3, 1, 1, 1):
        return "winograd"
    return "library" if x.dtype is torch.bfloat16 and inputs % 2 else "direct"  # which takes pairs


def _in_whole_vectors(t: Tensor) -> Tensor:
    return F.pad(t, (0, -t.shape[-1] % cpu_kernels().vector_width())).contiguous()


def _panels(matrices: Tensor) -> Tensor:
    """(N, depth, outputs, ...) -> (N, panels end to end). See csrc/cpu/panels.h."""
    parts = matrices.split(cpu_kernels().panel_width(), dim=2)
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _taps(filter: Filter) -> Tensor:
    """(height, width, inputs, outputs)."""
    return _in_whole_vectors(filter.weight.permute(2, 3, 1, 0))


def _pack_direct(filter: Filter, dtype: torch.dtype) -> Tensor:
    rows = _taps(filter).to(dtype).flatten(0, 2)
    return _panels(rows.view(1, -1, 4 // dtype.itemsize, rows.shape[1]).transpose(2, 3))


def _pack_winograd(filter: Filter) -> Tensor:
    taps = _panels(_taps(filter).flatten(0, 1)).unflatten(0, (3, 3))
    points = taps.new_empty(TILE + 2, TILE + 2, taps.shape[2])
    return points.view(cpu_kernels().winograd_points(taps, points), -1)


_PACKERS = {"winograd": _pack_winograd, "depthwise": lambda filter: _taps(filter).flatten(0, 2)}


def gate_gains(x: Tensor, gate: Gate, gains: Tensor) -> None:
    cpu_kernels().folded_gate(x, gate, gains, torch.get_num_threads())


def max_pool(x: Tensor, footprint: Footprint, y: Tensor) -> None:
    cpu_kernels().max_pool(x, footprint, y, torch.get_num_threads())


def take_images(images: Tensor, factor: float, padding: float, y: Tensor) -> None:
    """y, which is float32, becomes `factor` times the images, padded below and to the right."""
    images = images if images.dtype is torch.uint8 else images.float()
    cpu_kernels().take_images(images, factor, padding, y, torch.get_num_threads())


def empty_flags(batch: int, height: int, width: int) -> Tensor:
    return torch.empty(batch, -(-height // TILE), -(-width // TILE), dtype=torch.uint8)


def flag_tiles(logits: Tensor, conf: Tensor, flags: Tensor, around: Tensor) -> None:
    """The tiles where a sigmoid may exceed `conf`, and in `around` their neighbours too."""
    cpu_kernels().flag_tiles(logits, conf, flags, around, torch.get_num_threads())
