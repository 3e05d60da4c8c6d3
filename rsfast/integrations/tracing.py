"""Reads a block's forward as a torch.fx graph, without running any of its layers.

The graph takes the list from `Assumptions.layers_of`, then the block's inputs. Activations and
layers that hold a batch norm are read too. Every other layer is a call.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, partialmethod
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from rsfast.integrations.assumptions import ABSENT, Assumptions, outline
from rsfast.integrations.isolation import is_constant, isolated, recorded
from rsfast.integrations.norms import NORMS, holds_activation, without_activation
from rsfast.integrations.placement import path_from
from rsfast.integrations.report import PassedOver
from rsfast.ops.checks import is_altered

_ACTIVATIONS = (nn.SiLU, nn.ReLU, nn.Hardtanh, nn.LeakyReLU, nn.Hardswish, nn.Identity)
_DEVICE_FLAGS = ("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu")


class Situation(NamedTuple):
    """What a forward is told, if it asks."""

    training: bool
    device: str  # its type


def holds_a_norm(layer: nn.Module) -> bool:
    return any(isinstance(inner, NORMS) for inner in layer.modules())


def compiled(graph: fx.Graph) -> Callable[..., Any]:
    return fx.GraphModule(nn.Module(), graph).forward


def called_layer(node: fx.Node | None) -> Any:
    """The layer that a node calls, if it calls one."""
    return None if node is None or node.target is not operator.call else node.meta.get("layer")


class Trace(fx.proxy.GraphAppendingTracer):
    """Nodes of the block's own code, and not of a layer's, have meta["own"] set.

    `readable` remembers from one block to the next which layers can be read, and what that assumes.
    """

    def __init__(self, block: nn.Module, situation: Situation, readable: dict[Any, Any]) -> None:
        super().__init__(fx.Graph())
        self.situation, self.readable, self.depth = situation, readable, 0
        self.assumptions, self.layers = Assumptions(), list[Any]([block])
        self.stand_ins: dict[tuple[int, str], _StandIn] = {}
        self.listed = self.graph.placeholder("layers")
        self.look_ups: dict[int, fx.Node] = {}
        try:
            forward = block.__class__.forward
            self.inputs = [self.graph.placeholder(f"input_{i}") for i in range(_arity(forward))]
            self.on_device, stand_in = set(self.inputs), _StandIn(self, 0)
            result = isolated(forward, self.record)(stand_in, *map(self.proxy, self.inputs))
            self.graph.output(self.create_arg(result))
        except PassedOver:
            raise
        except NameError as error:
            raise PassedOver(f"its forward uses `{error.name}`, which cannot be traced") from None
        except fx.proxy.TraceError:
            raise PassedOver("its forward branches or loops on its input") from None
        except Exception as error:  # anyone's code, on stand-ins
            raise PassedOver(f"its forward cannot be traced ({type(error).__name__})") from None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta["own"] = self.depth == 0
        return _Symbol(node, self)

    def iter(self, obj: fx.Proxy) -> Iterator[fx.Proxy]:
        if obj.node.target == "chunk" and obj.node.args[1:] == (2, 1):  # as C2f has it
            return iter((obj[0], obj[1]))  # type: ignore[index]
        return super().iter(obj)

    def record(self, function: Any, /, *arguments: Any, **options: Any) -> fx.Proxy:
        return self.create_proxy("call_function", function, arguments, options)

    def look_up(self, number: int) -> fx.Node:
        """The node that gives a layer."""
        if number not in self.look_ups:
            with self.graph.inserting_after(self.inputs[-1]):
                self.look_ups[number] = self.graph.call_function(
                    operator.getitem, (self.listed, number)
                )
        return self.look_ups[number]

    def bypass(self, number: int) -> None:
        """The fused form stands in for this layer, and does not call it."""
        self.assumptions.bypassed[number] = self.layers[number].__class__

    def bypass_all(self, number: int) -> None:
        """The same, and for its own layers too."""
        for name, layer in self.layers[number]._modules.items():
            if layer is not None:
                self.child(number, name)
                self.bypass(self.assumptions.places.index((number, name)) + 1)
        self.bypass(number)

    def child(self, parent: int, name: str) -> "_StandIn":
        if (parent, name) not in self.stand_ins:
            self.stand_ins[parent, name] = _StandIn(self, len(self.layers))
            self.assumptions.places.append((parent, name))
            self.layers.append(self.layers[parent]._modules[name])
        return self.stand_ins[parent, name]

    def attribute(self, number: int, name: str) -> Any:
        layer = self.layers[number]
        if layer._modules.get(name) is not None:
            return self.child(number, name)
        value = getattr(layer, name, ABSENT)
        if name == "training":
            value = self.assumptions.training = self.situation.training
        self.assumptions.settings[number, name] = outline(value)
        if value is ABSENT:
            raise AttributeError(name)
        if isinstance(value, Tensor):
            return self.record(getattr, self.proxy(self.look_up(number)), name)
        if type(value) is MethodType and value.__self__ is layer:
            return partial(isolated(value.__func__, self.record), _StandIn(self, number))
        return recorded(value, self.record)

    def device_of(self, symbol: fx.Proxy) -> str | None:
        """Its type, if that is sure to be the inputs'."""
        if (path := path_from(self.on_device, symbol.node)) is None:
            return None
        for node in path:
            if "layer" in node.meta:  # a later hook might move its result
                self.bypass_all(node.meta["number"])
        self.on_device |= path
        self.assumptions.device = self.situation.device
        return self.situation.device

    def members(self, number: int) -> list["_StandIn"]:
        layer = self.layers[number]
        if type(layer).__iter__ not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            raise TypeError
        self.assumptions.members[number] = list(layer._modules)
        return [self.child(number, name) for name in layer._modules]

    def call(self, number: int, /, *arguments: Any, **options: Any) -> Any:
        layer, symbol = self.layers[number], self.proxy(self.look_up(number))
        if not all(
            isinstance(a, fx.Proxy) or is_constant(a) for a in (*arguments, *options.values())
        ):
            raise PassedOver("its forward hands a layer a list, which that layer may change")
        if not options and self._can_read(layer, arguments):
            self.bypass(number)
            self.depth += 1
            result = isolated(layer.__class__.forward, self.record)(
                _StandIn(self, number), *arguments
            )
            self.depth -= 1
            return result
        if splits := holds_activation(layer):
            self.bypass(number)
            symbol = self.record(without_activation, symbol)
        result = self.record(operator.call, symbol, *arguments, **options)
        result.node.meta.update(layer=without_activation(layer) if splits else layer, number=number)
        return self.child(number, "act")(self.child(number, "drop")(result)) if splits else result

    def _can_read(self, layer: nn.Module, arguments: tuple[Any, ...]) -> bool:
        key = (layer, len(arguments), self.situation)
        if key not in self.readable:
            self.readable[key] = None
            wanted = isinstance(layer, _ACTIVATIONS) or holds_a_norm(layer)
            called_plainly = type(layer).__call__ is nn.Module.__call__ and not is_altered(layer)
            if wanted and called_plainly and not isinstance(layer, NORMS):
                with suppress(PassedOver):
                    trace = Trace(layer, self.situation, self.readable)
                    if len(trace.inputs) == len(arguments):
                        self.readable[key] = trace.assumptions
        if (assumptions := self.readable[key]) is None:
            return False
        return assumptions.device is None or all(
            isinstance(a, fx.Proxy) and self.device_of(a) for a in arguments
        )


def _arity(forward: Callable[..., Any]) -> int:
    """The required inputs. A call that passes any other goes to the block's own forward."""
    _self, *rest = inspect.signature(forward).parameters.values()
    return max(1, sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in rest))


class _StandIn:
    """For a layer. It notes what the forward asks of it."""

    def __init__(self, trace: Trace, number: int) -> None:
        self.__trace, self.__number = trace, number

    def __getattr__(self, name: str) -> Any:
        return self.__trace.attribute(self.__number, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__trace.call(self.__number, *arguments, **options)

    def __iter__(self) -> Iterator["_StandIn"]:
        return iter(self.__trace.members(self.__number))

    def __getitem__(self, index: int) -> "_StandIn":
        return self.__trace.members(self.__number)[operator.index(index)]

    def __len__(self) -> int:
        return len(self.__trace.members(self.__number))

    def __bool__(self) -> bool:
        return not hasattr(self.__trace.layers[self.__number], "__len__") or len(self) > 0


class _Symbol(fx.Proxy):
    """fx would record `a += b` as `a + b`, which leaves a's aliases unchanged."""

    __hash__ = None  # type: ignore[assignment]  # or `x.dtype in {...}` would just be false

    def __getattr__(self, name: str) -> Any:
        tracer: Any = self.tracer
        if name in _DEVICE_FLAGS and (device := tracer.device_of(self)):
            return name == f"is_{device}"
        return _Attribute(self, name)

    def __len__(self) -> int:
        raise TypeError  # which `list` takes to mean that it has none


class _Attribute(fx.proxy.Attribute, _Symbol):
    def __getattr__(self, name: str) -> Any:
        tracer: Any = self.tracer
        if (self.attr, name) == ("device", "type") and (device := tracer.device_of(self.root)):
            return device
        return super().__getattr__(name)


def _in_place(self: Any, function: Any, other: Any) -> fx.Proxy:
    return self.tracer.record(function, self, other)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(_Symbol, f"__i{_name}__", partialmethod(_in_place, getattr(operator, f"i{_name}")))
