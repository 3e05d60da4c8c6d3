"""Copies of functions that can reach nothing but their arguments and torch.

A trace of such a copy holds all that the original would do. Plain torch.fx would drop a `with`
block or a write to an attribute, and freeze a global flag or a random number.
"""

import builtins
import dis
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx

from rsfast.integrations.report import PassedOver

Record = Callable[..., fx.Proxy]  # (function, *arguments, **options)

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.memory_format)
_INTROSPECTION = ("__class__", "__dict__", "grad", "grad_fn")
_UNTRACEABLE = {
    "STORE_ATTR": "sets an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_GLOBAL": "sets a global",
    "IMPORT_NAME": "imports a module",
    "PUSH_EXC_INFO": "has a `with` or `try` block",
}


def is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or (type(value) is tuple and all(map(is_constant, value)))


def is_from_torch(value: Any) -> bool:
    """A module or a function."""
    if isinstance(value, ModuleType):
        home = value.__name__
    elif isinstance(value, FunctionType | BuiltinFunctionType):
        home = value.__module__ or ""
    else:
        return False
    return home.partition(".")[0] == "torch"


def recorded(value: Any, record: Record) -> Any:
    """A constant, or a function or module of torch's whose calls go to `record`."""
    if is_constant(value):
        return value
    if not is_from_torch(value):
        raise PassedOver(f"its forward uses a {type(value).__name__}, which may change")
    return _Namespace(value, record) if isinstance(value, ModuleType) else partial(record, value)


class _Namespace:
    def __init__(self, module: ModuleType, record: Record) -> None:
        self.__module, self.__record = module, record

    def __getattr__(self, name: str) -> Any:
        return recorded(getattr(self.__module, name), self.__record)


def isolated(function: Any, record: Record) -> FunctionType:
    """Helper functions are isolated in turn. Any other global is a NameError, if it is used."""
    if type(function) is not FunctionType or set(function.__code__.co_freevars) - {"__class__"}:
        raise PassedOver("its forward is wrapped by another function")
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if not is_constant(defaults):
        raise PassedOver("its forward has a default argument that may change")
    scope: dict[str, Any] = {"__builtins__": {}}
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name, _BUILTINS.get(name))
        if is_from_torch(value):
            scope[name] = recorded(value, record)
        elif value is math or (name in _BUILTINS and value is _BUILTINS[name]):
            scope[name] = value
        elif type(value) is FunctionType:
            scope[name] = partial(_call_isolated, value, record)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _call_isolated(function: Any, record: Record, /, *arguments: Any, **options: Any) -> Any:
    return isolated(function, record)(*arguments, **options)


def _not_on_tensors(look_up: Callable[..., Any], owner: Any, *rest: Any) -> Any:
    if isinstance(owner, fx.Proxy | partial):  # the first has every attribute, the second none
        raise fx.proxy.TraceError
    return look_up(owner, *rest)


_BUILTINS: dict[str, Any] = {
    name: getattr(builtins, name)
    for name in ("enumerate", "float", "int", "len", "list", "range", "reversed", "tuple", "zip")
} | {look_up.__name__: partial(_not_on_tensors, look_up) for look_up in (getattr, hasattr)}


@cache
def _names_in(code: CodeType) -> set[str]:
    names = set()
    for previous, instruction in pairwise(_instructions(code)):
        if instruction.opname in _UNTRACEABLE:
            raise PassedOver(f"its forward {_UNTRACEABLE[instruction.opname]}")
        # A stand-in would give these the wrong answer, and not know that it had been asked.
        if instruction.opname == "IS_OP" and previous.opname != "LOAD_CONST":
            raise PassedOver("its forward compares with `is`")
        if instruction.opname == "LOAD_ATTR" and instruction.argval in _INTROSPECTION:
            raise PassedOver(f"its forward reads `{instruction.argval}`")
        if instruction.opname == "LOAD_GLOBAL":
            names.add(instruction.argval)
    return names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
