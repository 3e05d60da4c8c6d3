"""Running out of memory, with what to change."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from rsfast.models import DetectionModel

MOST_BYTES_A_PIXEL = 20_000  # that any of the models keeps for the backward pass

_EXHAUSTED = re.compile(r"out of memory|can't allocate|not enough memory|ALLOC_FAILED|bad_alloc")


def saved_bytes(module: nn.Module, forward: Callable[[], object]) -> int:
    """The memory that a forward pass keeps for the backward pass, the module's own aside."""
    storages: dict[int, int] = {}

    def note(t: Tensor) -> Tensor:
        storages[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
        return t.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        output = forward()  # held, so that no address is used twice
    del output
    for tensor in (*module.parameters(), *module.buffers()):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storages.values())


def check_room(model: DetectionModel, batch: int, imgsz: int, dtype: torch.dtype) -> None:
    """For a CPU. Linux would kill a process that outgrows the memory, and leave no message."""
    pixels, room = batch * imgsz**2, free_bytes()
    if room is None or pixels * MOST_BYTES_A_PIXEL < room:
        return
    trial, side = copy.deepcopy(model).train(), max(256, model.LEAST_SIDE)
    images = torch.zeros(2, model.architecture.in_channels, side, side, dtype=dtype)
    with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
        need = saved_bytes(trial, lambda: trial.predictions(images)) * pixels / (2 * side**2)
    if need > room:
        raise MemoryError(
            f"A step of {batch} images of {imgsz} px needs over {need / 2**30:,.1f} GB, and "
            f"{room / 2**30:,.1f} GB are free. Lower --batch or --imgsz."
        )


def free_bytes() -> int | None:
    """Within the container's limit, if there is one. None where the system does not say."""
    try:
        kilobytes = re.findall(
            r"(?:MemAvailable|SwapFree): *(\d+)", Path("/proc/meminfo").read_text()
        )
    except OSError:
        return None
    room = 1024 * sum(map(int, kilobytes))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            room = min(room, int(Path("/sys/fs/cgroup", name).read_text()))
    return room


@contextmanager
def advising(device: torch.device, advice: str) -> Iterator[None]:
    """Puts the advice in place of an allocator's message."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not _EXHAUSTED.search(str(error)):
            raise
        if "--batch" in str(error):
            raise
        if (
            device.type == "cuda"
            and "CPUAllocator" not in str(error)
            and type(error) is not MemoryError
        ):
            raise torch.OutOfMemoryError(f"The GPU ran out of memory. {advice}") from error
        raise MemoryError(f"The machine ran out of memory. {advice}") from error
