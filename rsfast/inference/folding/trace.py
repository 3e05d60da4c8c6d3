"""Runs a folded model's own `forward` on maps that have a shape and no values, to list its steps.

A concatenation becomes no step: its parts are given their places in the whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rsfast.ops import kernels
from rsfast.ops.folded import Addends, Filter, Footprint, launchers


@dataclass(eq=False)
class Block:
    """The memory of a map. With a `home`, it is part of another block."""

    channels: int
    pixels: int  # of one image
    dtype: torch.dtype
    home: "Block | None" = None
    offset: int = 0  # in its home, in elements
    is_interleaved: bool = False  # whether it has some channels of each of its home's pixels

    @property
    def pitch(self) -> int:
        return self.home.pitch if self.home and self.is_interleaved else self.channels

    def place(self) -> tuple["Block", int]:
        """The outermost block, and where this one starts in each of its images."""
        if self.home is None:
            return self, 0
        root, offset = self.home.place()
        return root, offset + self.offset


class Step(NamedTuple):
    """It fills its last argument, and reads the others."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]


class Traced:
    """Takes the place of a tensor in the few functions that the blocks call."""

    requires_grad = False

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any, named: Any = None) -> Any:
        return _FUNCTIONS[function](*given, **named or {})


@dataclass(eq=False)
class Map(Traced):
    trace: "Trace"
    block: Block
    shape: tuple[int, ...]
    first: int = 0  # of the block's channels
    maker: Step | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.block.dtype

    @property
    def device(self) -> torch.device:
        return self.trace.device

    def numel(self) -> int:
        """None, which keeps the blocks off the paths that they have for training."""
        return 0

    def channels(self, first: int, count: int) -> "Map":
        return Map(
            self.trace, self.block, (self.shape[0], count, *self.shape[2:]), self.first + first
        )

    def chunk(self, parts: int, dim: int) -> list["Map"]:
        count = self.shape[1] // parts
        return [self.channels(i * count, count) for i in range(parts)]

    def convolved(
        self,
        filter: Filter,
        dtype: torch.dtype,
        addends: Addends = Addends(),  # noqa: B008
        wanted: Tensor | None = None,
    ) -> "Map":
        y = self.trace.map(len(filter.weight), filter.footprint.result_size(*self.shape[2:]), dtype)
        y.maker = self.trace.add(self.trace.launchers.convolve, self, filter, addends, wanted, y)
        return y

    def __add__(self, other: "Map") -> "Map":
        """A convolution takes the addend. Its first step is dropped, unless something reads it."""
        if other.maker is not None and self.dtype is other.dtype:
            x, filter, addends, wanted, _ = other.maker.arguments
            if addends.after is None:
                return x.convolved(filter, other.dtype, addends._replace(after=self), wanted)
        return self.trace.produce_by_torch(torch.add, self, other, like=other)


@dataclass(eq=False)
class Doubled(Traced):
    """Nearest-neighbour upsampling, which only `upsample_onto` uses."""

    small: Map

    def __getitem__(self, _crop: Any) -> "Doubled":
        return self


@dataclass(eq=False)
class Upsampled(Traced):
    """The result of `upsample_onto`. A 1x1 convolution reads the two maps as they are."""

    small: Map
    large: Map

    def __getattr__(self, name: str) -> Any:
        return getattr(self.large, name)

    @cached_property
    def joined(self) -> Map:
        height, width = size = self.large.shape[2:]

        def doubled(x: Tensor) -> Tensor:
            return F.interpolate(x, scale_factor=2.0)[:, :, :height, :width]

        trace = self.small.trace
        return _cat(
            [trace.produce_by_torch(doubled, self.small, like=self.small, size=size), self.large]
        )


def whole(x: Map | Upsampled) -> Map:
    return x.joined if isinstance(x, Upsampled) else x


class Trace:
    def __init__(self, batch: int, device: torch.device) -> None:
        self.batch, self.device = batch, device
        self.steps: list[Step] = []
        self.launchers = launchers(probe := torch.empty(0, device=device))
        self.is_taped = not kernels.runs_triton(probe)

    def map(self, channels: int, size: Sequence[int], dtype: torch.dtype) -> Map:
        return Map(self, Block(channels, size[0] * size[1], dtype), (self.batch, channels, *size))

    def add(self, function: Callable[..., None], *arguments: Any) -> Step:
        self.steps.append(Step(function, arguments))
        return self.steps[-1]

    def produce(
        self, function: Callable[..., None], *arguments: Any, like: Map, size: Sequence[int] = ()
    ) -> Map:
        self.add(
            function, *arguments, y := self.map(like.shape[1], size or like.shape[2:], like.dtype)
        )
        return y

    def produce_by_torch(self, function: Callable[..., Tensor], *maps: Map, **like: Any) -> Map:
        return self.produce(self._copying(function), *maps, **like)

    def copy(self, x: Map, y: Map) -> None:
        self.add(self._copying(Tensor.detach), x, y)

    def _copying(self, function: Callable[..., Tensor]) -> Callable[..., None]:
        defer = kernels.extension().defer
        return lambda *maps: defer(lambda: maps[-1].copy_(function(*maps[:-1])))

    def rows(self, maps: Sequence[Map], width: int) -> Map:
        """As `per_anchor`: the maps end to end, as (B, width, anchors, 1)."""
        sizes = [x.block.channels * x.block.pixels for x in maps]
        table = self.map(width, (sum(sizes) // width, 1), maps[0].dtype)
        for index, x in enumerate(maps):
            x.block.home, x.block.offset = table.block, sum(sizes[:index])
        return table


def _cat(parts: Sequence[Any], dim: int = 1) -> Any:
    if isinstance(parts[0], Doubled):
        return Upsampled(parts[0].small, parts[1])
    trace, done = parts[0].trace, 0
    joined = trace.map(sum(part.shape[1] for part in parts), parts[0].shape[2:], parts[0].dtype)
    for block, group in groupby(parts, lambda part: part.block):
        pieces = list(group)
        order = [c for piece in pieces for c in range(piece.first, piece.first + piece.shape[1])]
        if not block.home and block.dtype is joined.dtype and order == [*range(block.channels)]:
            block.home, block.offset, block.is_interleaved = joined.block, done, True
            done += block.channels
            continue
        for piece in pieces:
            trace.copy(piece, joined.channels(done, piece.shape[1]))
            done += piece.shape[1]
    return joined


def _max_pool(x: Map, size: int, stride: int, padding: int, *_: Any, **options: Any) -> Map:
    footprint = Footprint(size, size, stride, padding, padding)
    result_size = footprint.result_size(*x.shape[2:], ceil=options.get("ceil_mode", False))
    return x.trace.produce(x.trace.launchers.max_pool, x, footprint, like=x, size=result_size)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.cat: _cat,
    F.max_pool2d: _max_pool,
    F.interpolate: lambda small, **_: Doubled(small),
}
