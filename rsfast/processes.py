"""The processes of one job, as torchrun starts them. One alone needs no communication."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Processes:
    """Every process must make the same calls, in the same order."""

    rank: int = 0
    count: int = 1
    joined: bool = False

    @property
    def leads(self) -> bool:
        """Whether this is the one that writes and prints."""
        return self.rank == 0

    def share[Item](self, items: Sequence[Item], together: int = 1) -> list[Item]:
        """This process's, in runs of `together`."""
        return [item for i, item in enumerate(items) if i // together % self.count == self.rank]

    def gather[Item](self, item: Item) -> list[Item]:
        """Each process's item, by rank."""
        items: list[Any] = [item] * self.count
        if self.joined:
            with _together():
                dist.all_gather_object(items, item)
        return items

    def follow[Item](self, item: Item) -> Item:
        """The leader's item."""
        items = [item]
        if self.joined:
            with _together():
                dist.broadcast_object_list(items)
        return items[0]

    def average(self, tensor: torch.Tensor) -> None:
        """In place, and to the same bits in every process."""
        if self.joined:
            with _together():
                dist.all_reduce(tensor.div_(self.count))


ALONE = Processes()


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def is_first_process() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def own_device(device: torch.device) -> str:
    """Under torchrun, a GPU without a number is that of the process's rank on its machine."""
    is_open = device.type == "cuda" and device.index is None and under_torchrun()
    return f"cuda:{os.environ['LOCAL_RANK']}" if is_open else str(device)


@contextmanager
def joining(device: torch.device, timeout: timedelta | None = None) -> Iterator[Processes]:
    """Join the others, if torchrun started this process. A group that exists is used as it is."""
    if not under_torchrun():
        yield ALONE
        return
    if own_group := not dist.is_initialized():
        on_gpu = device.type == "cuda"
        backend, own = ("nccl", device) if on_gpu else ("gloo", None)
        dist.init_process_group(backend, timeout=timeout, device_id=own)
    yield Processes(dist.get_rank(), dist.get_world_size(), joined=True)
    if own_group:  # not after an error, since that would wait for the others
        dist.destroy_process_group()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ConnectionError(f"Another process of this run has stopped: {cause:.200}") from None
