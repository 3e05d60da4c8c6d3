"""Builds layers whose tensors have shapes and no values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _NotInitialising(TorchFunctionMode):
    """The first draw on a meta tensor would import SymPy, which takes longer than a prediction."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def hollow() -> Iterator[None]:
    with torch.device("meta"), _NotInitialising():
        yield
