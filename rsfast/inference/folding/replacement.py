"""Puts folded layers in place of a model's own."""

from typing import Any

import torch
from torch import nn

from rsfast.inference.folding.layers import (
    FoldedConv,
    FoldedMhsa,
    FoldedPfem,
    Unfolded,
    folded_weights,
)
from rsfast.models import DetectionModel
from rsfast.models.imagenet import Standardise
from rsfast.models.ssd import L2Norm
from rsfast.models.yolo.head import Branch
from rsfast.nn import DFE, EMA, FPAM, MHSA, PFEM, SAM, SFE, ConvBNAct
from rsfast.nn.blocks import Conv
from rsfast.ops.checks import is_altered, is_plain, is_plain_conv
from rsfast.ops.folded import Footprint

FOLDED = (FoldedConv, FoldedPfem, FoldedMhsa, Unfolded)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.Identity, nn.MaxPool2d)  # which a trace sees through
# Their own code needs real tensors. The last is timm's.
UNFOLDED = (EMA, SAM, SFE, DFE, FPAM, L2Norm, Standardise, nn.ZeroPad2d, "SqueezeExcite")


def fold(model: DetectionModel, dtype: torch.dtype) -> None:
    """In place. A layer that was replaced, altered or given a hook stays as it is."""
    _fold_children(model, dtype)
    for branch in (*model.head.get_submodule("boxes"), *model.head.get_submodule("classes")):  # type: ignore[misc]
        if isinstance(last := branch[-1] if isinstance(branch, Branch) else branch, FoldedConv):
            last.result_dtype = torch.float32  # bfloat16's logits would move boxes and tie scores


def is_traceable(module: nn.Module) -> bool:
    kind = type(module)
    if is_altered(module) or kind in FOLDED:
        return not is_altered(module)
    is_own = kind.__module__.startswith("rsfast.") and kind not in (*UNFOLDED, PFEM, MHSA, Conv)
    return (is_own or kind in CONTAINERS) and all(map(is_traceable, module.children()))


def _fold_children(parent: nn.Module, dtype: torch.dtype) -> None:
    for name, child in list(parent._modules.items()):
        if child is None:
            continue
        if (folded := _folded(child, parent, dtype)) is None:
            _fold_children(folded := child, dtype)
            is_known = type(child) in UNFOLDED or type(child).__name__ in UNFOLDED
            if is_known and _is_as_built(child):
                folded = Unfolded(child, dtype)
        parent.add_module(name, folded)


def _folded(layer: Any, parent: nn.Module, dtype: torch.dtype) -> nn.Module | None:
    if is_plain(layer, ConvBNAct) and _is_fixed(layer.bn):
        return _convolution(layer.conv, layer.bn, layer.activation, dtype)
    if is_plain(layer, Conv):
        return _convolution(layer.conv, None, "relu" if layer.relu else "identity", dtype)
    if type(parent) in (Branch, SAM):
        return _convolution(layer, None, "identity", dtype)
    if is_plain(layer, PFEM):
        branches = zip((layer.conv1x1, layer.conv3x3), (1, 3), strict=True)
        plain = all(is_plain_conv(conv, size, bias=False) for conv, size in branches)
        fixed = all(map(_is_fixed, (layer.bn1x1, layer.bn3x3, layer.bn_gate)))
        return (
            FoldedPfem(layer, dtype) if plain and fixed and is_plain_conv(layer.gate, 1) else None
        )
    if is_plain(layer, MHSA):
        plain = all(is_plain(m, nn.Linear) and m.bias is not None for m in (layer.qkv, layer.proj))
        return FoldedMhsa(layer, dtype) if plain else None
    return None


def _convolution(conv: Any, norm: Any, activation: str, dtype: torch.dtype) -> FoldedConv | None:
    if not is_plain(conv, nn.Conv2d) or isinstance(conv.padding, str):
        return None
    is_even = len({*conv.stride}) == len({*conv.dilation}) == 1
    if not is_even or conv.padding_mode != "zeros" or activation == "leaky_relu":
        return None
    footprint = Footprint(*conv.kernel_size, conv.stride[0], *conv.padding, conv.dilation[0])  # type: ignore[call-arg]
    return FoldedConv(folded_weights(conv, norm), footprint, dtype, activation, conv.groups)


def _is_fixed(norm: Any) -> bool:
    is_known = is_plain(norm, nn.BatchNorm2d) or is_plain(norm, nn.SyncBatchNorm)
    return is_known and all(t is not None for t in (norm.running_mean, norm.weight, norm.bias))


def _is_as_built(layer: nn.Module) -> bool:
    if isinstance(layer, EMA):
        convolutions = is_plain_conv(layer.conv1x1, 1) and is_plain_conv(layer.conv3x3, 3)
        return convolutions and is_plain(layer.gn, nn.GroupNorm) and not is_altered(layer)
    return not is_altered(layer)
