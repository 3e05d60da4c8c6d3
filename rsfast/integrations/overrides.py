"""Replaces the methods of one object, through a subclass that only it has.

Its attributes stay as they are. Deep copies and DataParallel's replicas keep the methods, where a
bound method stored on the object would go on using the original's weights. Pickles hold the
original class, and open without rsfast.
"""

import copy
import copyreg
from collections.abc import Callable
from typing import Any

_set_class = object.__dict__["__class__"].__set__


def can_override(target: object) -> bool:
    """Not if its class has its own way to be copied."""
    kind: Any = target.__class__
    return (
        kind.__reduce__ is object.__reduce__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and not hasattr(kind, "__deepcopy__")
    )


def override(target: object, **methods: Callable[..., Any]) -> None:
    base, original = type(target), target.__class__
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__class__": property(lambda _: original, _set_class),  # which pickle compares
        "__reduce_ex__": _reduce,
        "__deepcopy__": _deep_copy,
        "__prepare_scriptable__": revert,  # TorchScript compiles the original source
    }
    _set_class(target, type(original.__name__, (base,), namespace | methods))


def is_overridden(target: object) -> bool:
    return type(target).__reduce_ex__ is _reduce


def revert[Target](target: Target) -> Target:
    if is_overridden(target):
        _set_class(target, target.__class__)
    return target


def _reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
    return copyreg.__newobj__, (self.__class__,), self.__getstate__()  # type: ignore[attr-defined]


def _deep_copy(self: Any, memo: dict[int, Any]) -> Any:
    clone = memo[id(self)] = object.__new__(type(self))
    state = copy.deepcopy(self.__getstate__(), memo)
    getattr(clone, "__setstate__", vars(clone).update)(state)
    return clone
