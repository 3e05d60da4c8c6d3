"""Argument checks that the ops share. They run before any kernel, on every back end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def check_map(op: str, x: Tensor, channels: int) -> None:
    shape = x.shape
    if len(shape) != 4 or shape[1] != channels:
        raise ValueError(f"{op} expects a (B, {channels}, H, W) tensor, not {tuple(shape)}.")
    if shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"{op} needs at least one position, not a map of {tuple(shape)}.")
    if not x.is_floating_point():
        raise TypeError(f"{op} expects a floating-point tensor, not {x.dtype}.")


def check_tensors(
    op: str, x: Tensor, tensors: Sequence[Tensor | None], shapes: Sequence[Sequence[int]]
) -> None:
    """Each tensor that is given must have its shape, and be on x's device."""
    device = x.device
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(f"{op} got tensors on two devices: {device} and {tensor.device}.")
        if tensor.shape != shape:
            raise ValueError(
                f"{op} needs a tensor of shape {tuple(shape)} for an input of {tuple(x.shape)}, "
                f"not one of {tuple(tensor.shape)}."
            )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give a convolution of x, if it applies."""
    # Meta has no autocast of its own. Naming a device takes longer than the rest.
    kind = "cpu" if x.is_cpu or x.is_meta else "cuda" if x.is_cuda else x.device.type
    if x.dtype is torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def is_altered(layer: nn.Module) -> bool:
    """Whether calling it may do more than its class's forward does."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
    )


def is_plain(layer: object, kind: type[nn.Module]) -> bool:
    """Whether a layer is known to compute what `kind` does, so that it need not be called."""
    return type(layer) is kind and not is_altered(layer)


def is_plain_conv(layer: nn.Conv2d, size: int, *, bias: bool = True) -> bool:
    """A dense size x size convolution whose zero padding keeps the map's size."""
    return (
        is_plain(layer, nn.Conv2d)
        and layer.kernel_size == (size, size)
        and layer.padding == (size // 2, size // 2)
        and layer.stride == layer.dilation == (1, 1)
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and (layer.bias is not None) == bias
    )
