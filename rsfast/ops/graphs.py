"""Recording a function's kernels once, to replay them with one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rsfast.ops import kernels

# Takes a function, and gives one that repeats its kernels and returns the same tensor.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


def taped(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A `Capture` for a CPU. The function may call only rsfast's C++ kernels and `defer`."""
    tape = kernels.extension().Tape()
    result = tape.record(function)

    def replay() -> Tensor:
        tape()
        return result

    return replay


class CudaCapture:
    """Its graphs share their memory: none runs while another's result is in use."""

    def __init__(self) -> None:
        self.pool: Any = None

    def __call__(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        # The decoding threads pin memory meanwhile, which the default mode forbids.
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"):
            result = function()
        self.pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
