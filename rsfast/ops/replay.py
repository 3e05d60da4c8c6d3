"""Records a Triton launcher's launches, and repeats them for arguments that are laid out alike.

At a detector's sizes, Triton takes longer to launch a kernel than a GPU takes to run it. A launcher
therefore goes through `launch` and `scratch`, and decides by nothing but its arguments' shapes,
strides, dtypes and values. It is recorded only if its kernels get no other tensors, such as a copy.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from rsfast.ops import kernels

MOST_RECORDINGS = 2048  # of one launcher
FORMATS = {"i1": "?", "u1": "?", "i32": "i", "i64": "q", "fp32": "f"}  # Triton's types, for struct
SCRATCH = 1  # see Parameter in csrc/python/replay.cpp
ALIGNMENT = 128  # floats

Parameter = tuple[int, int, int]


class Recorder:
    def __init__(self, arguments: Sequence[Any]) -> None:
        # Aliases, since one tensor may stand in two places now and not next time.
        self.arguments = tree_map_only(Tensor, Tensor.detach, arguments)
        self.tensors = [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Tensor)]
        self.places = {id(t): (SCRATCH + 1 + i, 0) for i, t in enumerate(self.tensors)}
        self.launches: list[tuple[int, int, int, int, list[Parameter]]] = []
        self.floats, self.repeatable = 0, True

    def note_scratch(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)  # which keeps its id its own
        self.places[id(tensor)] = (SCRATCH, 4 * self.floats)
        self.floats += tensor.numel() + -tensor.numel() % ALIGNMENT

    def note_launch(self, compiled: Any, programs: int, arguments: Sequence[Any]) -> None:
        try:
            facts = compiled.metadata
            if facts.global_scratch_size or facts.profile_scratch_size or facts.num_ctas != 1:
                self.repeatable = False
            parameters = list(self._parameters(tuple(compiled.src.signature.values()), arguments))
            threads = facts.warp_size * facts.num_warps
            self.launches.append((compiled.function, programs, threads, facts.shared, parameters))
        except (KeyError, AttributeError):  # an unknown tensor, or another release of Triton
            self.repeatable = False

    def _parameters(self, types: Sequence[Any], values: Sequence[Any]) -> Iterator[Parameter]:
        for kind, value in zip(types, values, strict=True):
            if isinstance(kind, tuple):
                yield from self._parameters(kind, value)
            elif isinstance(value, Tensor):
                yield 8, *self.places[id(value)]
            elif kind != "constexpr":
                packed = struct.pack(FORMATS[kind], value)
                yield len(packed), 0, int.from_bytes(packed, "little")


_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def launch(kernel: Any, programs: int, *arguments: Any, **options: int) -> None:
    """Grids are one-dimensional, since the other axes end at 65,535."""
    compiled = kernel[(programs,)](*arguments, **options)
    if recorder := _recorder.get():
        recorder.note_launch(compiled, programs, arguments)


def scratch(like: Tensor, floats: int) -> Tensor:
    """Memory that only the kernels may touch."""
    tensor = like.new_empty(floats, dtype=torch.float32)
    if recorder := _recorder.get():
        recorder.note_scratch(tensor)
    return tensor


def do_not_record() -> None:
    """For a launcher that has read a setting, which may change."""
    if recorder := _recorder.get():
        recorder.repeatable = False


class Replayed:
    """A launcher for the current GPU."""

    def __init__(self, launcher: Callable[..., None]) -> None:
        self.launcher, self.native = launcher, kernels.extension()
        self.recordings: dict[bytes, tuple[Any, int]] = {}

    def __call__(self, *arguments: Any) -> None:
        layout, addresses = self.native.describe(arguments)
        if (known := self.recordings.get(layout)) is None:
            if len(self.recordings) >= MOST_RECORDINGS:
                self.recordings.clear()
            self.recordings[layout] = self._record(arguments)
            return
        (recording, floats), x = known, arguments[0]
        if recording is None:
            self.launcher(*arguments)
        elif floats:
            memory = x.new_empty(floats, dtype=torch.float32)
            recording.replay(addresses, memory.data_ptr(), kernels.stream_of(x))
        else:
            recording.replay(addresses, 0, kernels.stream_of(x))

    def _record(self, arguments: Sequence[Any]) -> tuple[Any, int]:
        token = _recorder.set(recorder := Recorder(arguments))
        try:
            self.launcher(*recorder.arguments)
        finally:
            _recorder.reset(token)
        try:
            recording = self.native.Recording(recorder.launches) if recorder.repeatable else None
        except ValueError:  # the driver does not confirm the parameters
            recording = None
        return recording, recorder.floats
