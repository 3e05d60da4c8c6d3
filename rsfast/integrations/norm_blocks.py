"""The fused form of a block that has batch norms."""

import torch
from torch import Tensor

from rsfast.integrations import chains
from rsfast.integrations.assumptions import Fusion
from rsfast.integrations.joins import fuse_concatenations
from rsfast.integrations.tracing import Trace, compiled
from rsfast.ops.overhead import repays_a_launch


def fuse_norms(trace: Trace, confirmed: set[str]) -> Fusion | None:
    """None if the block's own code has nothing to add to what its layers gain by themselves."""
    found, convolutions = chains.find_chains(trace), chains.find_convolutions(trace)
    own = [node for node in trace.graph.nodes if node.meta.get("own")]
    gains = [chain.description for chain in found if not set(own).isdisjoint(chain.nodes)]
    if found and not set(own).isdisjoint(convolutions):
        gains.insert(0, "convolution")
    if not gains and not any(node.target in (torch.cat, torch.concat) for node in own):
        return None

    chains.fuse_chains(trace, found, confirmed)
    for node in convolutions:
        node.target = chains.convolve
        trace.bypass(node.meta["number"])
    if joins := fuse_concatenations(trace):
        gains += ["concatenation" for node in joins if node.meta["own"]]
    if not gains:
        return None
    count = len(trace.inputs)

    def takes(*inputs: Tensor) -> bool:
        return len(inputs) == count and (not joins or repays_a_launch(inputs[0]))

    description = ", ".join(dict.fromkeys(gains))
    return Fusion(description, trace.assumptions, takes, compiled(trace.graph))
