"""Decoding in threads. Pillow releases the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_batches(
    function: Callable[[Item], Result], batches: Iterable[Iterable[Item]], device: torch.device
) -> Iterator[list[Result]]:
    """Each batch's results, in order, for work on `device`."""
    # A GPU computes while the next batches are made. On a CPU that would stall the kernels.
    ahead = 4 if device.type == "cuda" else 0
    pending: deque[list[Future[Result]]] = deque()
    with ThreadPoolExecutor(torch.get_num_threads()) as workers:
        for batch in batches:
            pending.append([workers.submit(function, item) for item in batch])
            if len(pending) > ahead:
                yield [future.result() for future in pending.popleft()]
        while pending:
            yield [future.result() for future in pending.popleft()]
