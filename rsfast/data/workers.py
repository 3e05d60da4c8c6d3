"""Work in threads. The decoders and the kernels release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from rsfast.ops import kernels

MOST_LANES = 8  # each holds an image's maps


def thread_pool(workers: int, threads: int = 1) -> ThreadPoolExecutor:
    """Each worker gets `threads` for its kernels.

    Once there are more of OpenMP's threads than cores, they all sleep between kernels, and training
    takes half as long again.
    """
    return ThreadPoolExecutor(workers, initializer=_take_threads, initargs=(threads,))


def map_ahead[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    ahead: int,
    threads: int = 1,
) -> Generator[Result]:
    """The results in order, with up to `ahead` more under way. Each worker gets `threads`."""
    pending: deque[Future[Result]] = deque()
    pool = thread_pool(workers, threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_lanes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], count: int
) -> Iterator[Result]:
    """For `count` items that each keep a CPU busy. Threads that have their own never wait."""
    threads = torch.get_num_threads()
    lanes = min(threads // -(-threads // MOST_LANES), count)
    if lanes < 2 or (count % lanes and count < 4 * lanes):  # the last ones would leave cores idle
        return map(function, items)
    return map_ahead(function, items, lanes, 2 * lanes, threads // lanes)


def map_batches[Item, Result](
    function: Callable[[Item], Result], batches: list[list[Item]], device: torch.device
) -> Iterator[list[Result]]:
    """Each batch's results, in order, for training on `device`."""
    # A GPU computes while the next batches are made. On a CPU that would stall the kernels.
    ahead = 4 if device.type == "cuda" else 0
    pending: deque[list[Future[Result]]] = deque()
    with thread_pool(torch.get_num_threads()) as pool:
        for batch in batches:
            pending.append([pool.submit(function, item) for item in batch])
            if len(pending) > ahead:
                yield [future.result() for future in pending.popleft()]
        while pending:
            yield [future.result() for future in pending.popleft()]


def _take_threads(count: int) -> None:
    """For this thread alone, which torch.set_num_threads is not."""
    torch.get_num_threads()  # a thread's first call sets its count
    if kernels.has_extension():
        kernels.extension().set_own_threads(count)
