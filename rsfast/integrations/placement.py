"""Which of a trace's tensors are known to be on the same device as the block's inputs."""

import operator
from typing import Any

import torch
from torch import fx

from rsfast.ops.checks import is_altered

# A string is a tensor's method.
_STAYING = {
    *("chunk", "split", "clone", "contiguous", "relu", "sigmoid", torch.cat, torch.concat),
    *(operator.getitem, operator.add, operator.iadd, operator.mul),
}
_STAYING_FUNCTIONS = ("torch.nn.functional", "torch._C._nn")
_STAYING_LAYERS = ("torch.nn.modules.", "rsfast.nn.")


def path_from(known: set[fx.Node], node: fx.Node) -> set[fx.Node] | None:
    """The nodes that lead from the `known` ones to this one, unless any might move a tensor."""
    path, pending = set[fx.Node](), [node]
    while pending:
        if (node := pending.pop()) in known or node in path:
            continue
        is_call = "layer" in node.meta
        sources = node.all_input_nodes[is_call:]  # a call's first is its layer
        if not sources or not (_stays(node.meta["layer"]) if is_call else _keeps(node.target)):
            return None
        path.add(node)
        pending += sources
    return path


def _stays(layer: torch.nn.Module) -> bool:
    return all(
        type(inner).__module__.startswith(_STAYING_LAYERS) and not is_altered(inner)
        for inner in layer.modules()
    )


def _keeps(function: Any) -> bool:
    return function in _STAYING or getattr(function, "__module__", None) in _STAYING_FUNCTIONS
