"""The fused forms of a block that has batch norms."""

from typing import Any

from torch import Tensor

from rsfast.integrations import chains
from rsfast.integrations.fusion import Fusion
from rsfast.integrations.joins import CONCATENATIONS, fuse_concatenations
from rsfast.integrations.tracing import Trace, compiled
from rsfast.ops.concatenation import runs_eagerly
from rsfast.ops.overhead import LEAST_FOR_CURVES, is_large


def fuse_norms(trace: Trace, confirmed: chains.Confirmed) -> list[Fusion]:
    """There are none if the block's own code adds nothing to what its layers gain by themselves."""
    found, convolutions = chains.find_chains(trace), chains.find_convolutions(trace)
    own = {node for node in trace.graph.nodes if node.meta.get("own")}
    gains = [chain.description for chain in found if not own.isdisjoint(chain.nodes)]
    if found and not own.isdisjoint(convolutions):
        gains.insert(0, "convolution")
    if not gains and not any(node.target in CONCATENATIONS for node in own):
        return []

    chains.fuse_chains(trace, found, confirmed)
    chains.fuse_convolutions(trace, convolutions, confirmed)
    forms: list[Any] = [(compiled(trace.graph), None)]
    if joins := fuse_concatenations(trace):
        forms.insert(0, (compiled(trace.graph), _repays_joining))
        gains += ["concatenation" for node in joins if node in own]
    description = ", ".join(dict.fromkeys(gains))
    return [Fusion(description, trace.assumptions, len(trace.inputs), *f) for f in forms if gains]


def _repays_joining(x: Tensor) -> bool:
    return is_large(x, LEAST_FOR_CURVES) and runs_eagerly(x)
