"""What a rewritten graph calls. Each step takes a kernel where the map repays it.

Smaller maps go straight to PyTorch's functions. Leaving out the layers' own Python pays for the
checks that the block makes first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rsfast import ops
from rsfast.ops.concatenation import Slot
from rsfast.ops.layout import is_channels_last
from rsfast.ops.norm_act.small_maps import normalise
from rsfast.ops.overhead import repays_convolution, repays_fused_norm


def convolve(conv: Any, x: Tensor) -> Tensor:
    """conv(x), in the memory format that it would have."""
    held = conv._parameters  # quicker than attributes, but empty in DataParallel's replicas
    if len(held) != 2 or conv.padding_mode != "zeros":
        return conv.forward(x)
    weight, settings = held["weight"], (conv.stride, conv.padding, conv.dilation, conv.groups)
    if not repays_convolution(x, conv) or type(weight) not in (nn.Parameter, Tensor):
        return torch.conv2d(x, weight, held["bias"], *settings)
    if weight.stride(1) == 1 != weight.stride(3) and not is_channels_last(x):
        x = x.contiguous(memory_format=torch.channels_last)  # as such weights make the result
    return ops.convolution(x, conv)


def norm_step(options: dict[str, Any], rest: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`rest(norm(x), residual)` is the block's own code for what norm_act's `options` describe."""
    activation = options["activation"]

    def fused_norm(norm: Any, x: Tensor, residual: Any, into: Slot | None = None) -> Tensor:
        alone = residual is None and into is None
        if repays_fused_norm(x, activation, alone, norm.training) and _can_add(x, residual):
            return ops.norm_act(x, norm, residual, into=into, **options)
        return rest(normalise(norm, x), residual)

    return fused_norm


def _can_add(x: Tensor, residual: Any) -> bool:
    """Unless the two are alike, the sum's shape, dtype or format depends on how it was written."""
    return residual is None or (
        type(residual) is Tensor
        and (residual.shape, residual.dtype) == (x.shape, x.dtype)
        and is_channels_last(residual) == is_channels_last(x)
    )
