"""Rewrites a trace: fused norms write their results straight into the map that joins them.

That takes a concatenation, as in C2f and C3, whose parts and result only known ops can see.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from rsfast.integrations.chains import sole_user
from rsfast.integrations.steps import convolve
from rsfast.integrations.tracing import Trace, called_layer
from rsfast.nn import PFEM
from rsfast.ops.checks import is_altered
from rsfast.ops.concatenation import Concatenation, fork

CONCATENATIONS = (torch.cat, torch.concat)


class _Part(NamedTuple):
    source: fx.Node  # a fused norm
    shared: fx.Node  # what other nodes read: all of it, or its second half
    pieces: int  # that it has in the concatenation


def fuse_concatenations(trace: Trace) -> list[fx.Node]:
    """Returns the nodes that were replaced."""
    replaced = []
    for node in list(trace.graph.nodes):
        if node.target in CONCATENATIONS and (parts := _parts(trace, node)):
            _rewrite(trace, node, parts)
            replaced.append(node)
    return replaced


def _parts(trace: Trace, cat: Any) -> list[_Part]:
    user = sole_user(cat)
    if not cat.args or [*cat.args[1:], *cat.kwargs.values()] != [1]:
        return []
    if not isinstance(cat.args[0], list | tuple) or user is None or user.target is not convolve:
        return []
    pieces, parts = list(cat.args[0]), []
    while pieces:
        part = _Part(pieces[0], pieces[0], 1) if "norm" in pieces[0].meta else _halves(*pieces[:2])
        if part is None or _width(trace, part) % part.pieces:
            return []
        if not all(user is cat or _only_reads(trace, user) for user in part.shared.users):
            return []
        parts.append(part)
        del pieces[: part.pieces]
    return parts if len({part.source for part in parts}) == len(parts) else []


def _halves(first: Any, second: Any = None) -> _Part | None:
    """Of `source.chunk(2, 1)`, where only the concatenation reads the first."""
    if second is None or not first.target is second.target is operator.getitem:
        return None
    chunk = first.args[0]
    if (first.args, second.args) != ((chunk, 0), (chunk, 1)) or chunk.target != "chunk":
        return None
    source, *arguments = chunk.args
    private = (len(source.users), len(chunk.users), len(first.users)) == (1, 2, 1)
    if private and arguments == [2, 1] and "norm" in source.meta:
        return _Part(source, second, 2)
    return None


def _width(trace: Trace, part: _Part) -> int:
    return trace.attribute(part.source.meta["norm"], "num_features")


def _only_reads(trace: Trace, node: fx.Node) -> bool:
    layer = called_layer(node)
    if type(layer) is PFEM and not any(map(is_altered, layer.modules())):
        trace.bypass_all(node.meta["number"])
        return True
    return node.target is convolve or "norm" in node.meta


def _rewrite(trace: Trace, cat: fx.Node, parts: list[_Part]) -> None:
    graph, widths = trace.graph, [_width(trace, part) for part in parts]

    def pair(node: fx.Node) -> list[fx.Node]:
        return [graph.call_function(operator.getitem, (node, i)) for i in (0, 1)]

    with graph.inserting_after(trace.inputs[-1]):
        whole = graph.call_function(Concatenation, (widths,))
    joined = []
    for index, (part, width) in enumerate(zip(parts, widths, strict=True)):
        with graph.inserting_before(part.source):
            part.source.update_kwarg("into", graph.call_method("slot", (whole, index)))
        kept = part.source
        if readers := [user for user in part.shared.users if user is not cat]:
            with graph.inserting_before(part.source.next):
                kept, last = pair(graph.call_method("branch", (whole, kept, width // part.pieces)))
                twice = len(readers) == 2
                copies = (
                    pair(graph.call_function(fork, (last,))) if twice else [last] * len(readers)
                )
            for reader, copy in zip(readers, copies, strict=True):
                reader.replace_input_with(part.shared, copy)
        joined.append(kept)
    with graph.inserting_before(cat):
        cat.replace_all_uses_with(graph.call_method("join", (whole, joined)))
    halves = [node for node in cat.all_input_nodes if node.target is operator.getitem]
    for node in (cat, *halves, *{half.all_input_nodes[0] for half in halves}):
        graph.erase_node(node)
