"""Rewrites a trace: each batch norm, with the activation and the sum after it, becomes one op.

Convolutions go to their own.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from rsfast import ops
from rsfast.integrations.norms import NORMS, obstacle
from rsfast.integrations.probe import computes_the_same
from rsfast.integrations.report import PassedOver
from rsfast.integrations.steps import convolve, norm_step
from rsfast.integrations.tracing import Trace, called_layer, compiled
from rsfast.ops.checks import is_plain

# A string is a tensor's method.
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, "relu", "relu_"], "relu"),
    **dict.fromkeys([F.relu6, F.hardtanh], "relu6"),
    F.silu: "silu",
    F.leaky_relu: "leaky_relu",
    F.hardswish: "hardswish",
}
_SUMS, _SUMS_IN_PLACE = (operator.add, torch.add, "add"), (operator.iadd, "add_")

Confirmed = dict[str, Callable[..., Tensor]]  # steps that passed a probe, by what they stand for


class Chain(NamedTuple):
    nodes: list[fx.Node]  # the norm's call, and what follows it
    residual: fx.Node | None
    options: dict[str, Any]  # of norm_act

    @property
    def description(self) -> str:
        parts = [self.options["activation"]] * (self.options["activation"] != "identity")
        if self.residual is not None:
            parts.insert(0 if self.options.get("residual_first") else 1, "residual")
        text, follower = " + ".join(["norm", *parts]), type(called_layer(sole_user(self.nodes[-1])))
        if "activation" in follower.__module__:
            text += f" (not its {follower.__name__})"
        return text


def sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def find_chains(trace: Trace) -> list[Chain]:
    chains, taken = [], set[fx.Node]()
    for node in trace.graph.nodes:
        norm = called_layer(node)
        if isinstance(norm, NORMS) and _has_one_input(node) and obstacle(norm) is None:
            chains.append(_chain_from(node, taken))
            taken.update(chains[-1].nodes)
    return chains


def fuse_chains(trace: Trace, chains: list[Chain], confirmed: Confirmed) -> None:
    """The new nodes have the norm's number as meta["norm"]."""
    operations = [_operation(chain, confirmed) for chain in chains]
    replaced: dict[Any, fx.Node] = {}
    for chain, operation in zip(chains, operations, strict=True):
        first, last = chain.nodes[0], chain.nodes[-1]
        residual = replaced.get(chain.residual, chain.residual)
        with trace.graph.inserting_before(last):
            node = trace.graph.call_function(operation, (*first.args, residual))
        node.meta["norm"] = first.meta["number"]
        trace.bypass(first.meta["number"])
        replaced[last] = node
        last.replace_all_uses_with(node)
        for old in reversed(chain.nodes):
            trace.graph.erase_node(old)


def find_convolutions(trace: Trace) -> list[fx.Node]:
    return [
        node
        for node in trace.graph.nodes
        if is_plain(called_layer(node), nn.Conv2d) and _has_one_input(node)
    ]


def fuse_convolutions(trace: Trace, calls: list[fx.Node], confirmed: Confirmed) -> None:
    if calls and "Conv2d" not in confirmed:  # one stands for all: only its class could be patched
        conv = nn.Conv2d(4, 4, 3, padding=1, device="meta")
        if not computes_the_same(conv, operator.call, convolve, [(2, 4, 5, 7)]):
            raise PassedOver("on a probe input, Conv2d differs from a convolution")
        confirmed["Conv2d"] = convolve
    for call in calls:
        call.target = convolve
        trace.bypass(call.meta["number"])


def _has_one_input(call: fx.Node) -> bool:
    return len(call.args) == 2 and isinstance(call.args[1], fx.Node) and not call.kwargs


def _chain_from(call: fx.Node, taken: set[fx.Node]) -> Chain:
    nodes, residual = [call], None
    options: dict[str, Any] = {"activation": "identity"}
    while (user := sole_user(nodes[-1])) and user not in taken and _can_wait(nodes, user):
        if residual is None and (residual := _addend(user, nodes[-1])):
            nodes.append(user)
        elif options["activation"] == "identity" and (found := _activation(user)):
            if residual is not None and user.prev is not nodes[-1]:  # it might change meanwhile
                break
            options = {**found, "residual_first": residual is not None}
            nodes.append(user)
        else:
            break
    return Chain(nodes, residual, options)


def _can_wait(nodes: list[fx.Node], user: fx.Node) -> bool:
    """Whether the norm may run where `user` is, after whatever comes between."""
    norm, x = nodes[0].meta["layer"], nodes[0].all_input_nodes[-1]
    private = type(called_layer(x)) is nn.Conv2d and len(x.users) == 1
    node = nodes[-1]
    while (node := node.next) is not user:
        layer = called_layer(node)
        uses_the_norm = layer is not None and any(vars(m) is vars(norm) for m in layer.modules())
        # A call without tensors is there for its effect, as torch.set_grad_enabled is.
        if not private or uses_the_norm or not node.all_input_nodes:
            return False
    return True


def _addend(node: fx.Node, y: fx.Node) -> fx.Node | None:
    """What a node adds to y, if that is all it does."""
    others = [a for a in node.args if a is not y and isinstance(a, fx.Node)]
    is_sum = node.target in _SUMS or (node.target in _SUMS_IN_PLACE and node.args[0] is y)
    return others[0] if is_sum and len(node.args) == 2 and others and not node.kwargs else None


def _activation(node: fx.Node) -> dict[str, Any] | None:
    function: Any = node.target
    if function not in _ACTIVATIONS or len(node.all_input_nodes) != 1:
        return None
    options: dict[str, Any] = {"activation": _ACTIVATIONS[function]}
    if function in (F.leaky_relu, F.hardtanh):
        bound = inspect.signature(function).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        if function is F.leaky_relu:
            options["slope"] = float(bound.args[1])
        elif bound.args[1:3] != (0, 6):
            return None
    return options


def _operation(chain: Chain, confirmed: Confirmed) -> Callable[..., Tensor]:
    graph, options, layer = fx.Graph(), chain.options, chain.nodes[0].meta["layer"]
    copies: dict[Any, fx.Node] = {chain.nodes[0]: graph.placeholder("normalised")}
    copies[chain.residual] = graph.placeholder("residual")
    for node in chain.nodes[1:]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[chain.nodes[-1]])

    if (key := f"{layer} {options} {graph}") not in confirmed:
        rest = compiled(graph)
        if not computes_the_same(
            layer,
            lambda norm, x, residual=None: rest(norm(x), residual),
            lambda norm, x, residual=None: ops.norm_act(x, norm, residual, **options),
            [(2, layer.num_features, 3, 5)] * (1 if chain.residual is None else 2),
        ):
            raise PassedOver(f"on a probe input, it differs from {chain.description}")
        confirmed[key] = norm_step(options, rest)
    return confirmed[key]
