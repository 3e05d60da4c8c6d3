"""The steps of a model that is folded for inference. They serve `for_inference` alone.

Each fills its last argument. Maps are channels-last, perhaps slices of wider ones, and their
caller has checked them. Under a tape or a CUDA graph, a step can be recorded and replayed.
"""

from importlib import import_module
from typing import Any

from torch import Tensor

from rsfast.ops import kernels
from rsfast.ops.folded.filters import Addends, Filter, Footprint, Gate

__all__ = ["Addends", "Filter", "Footprint", "Gate", "launchers"]


def launchers(x: Tensor) -> Any:
    """The module, `native` or `triton`, with the steps for x's device."""
    return import_module(f"{__name__}.{'triton' if kernels.runs_triton(x) else 'native'}")
