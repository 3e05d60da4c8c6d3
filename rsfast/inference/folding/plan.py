"""A folded model's steps for one input size, with every map in its place in one arena."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rsfast.inference.folding.trace import Block, Map, Step, Trace
from rsfast.models.yolo.head import Branch
from rsfast.ops.decoding import SCORE, decode, result_shape
from rsfast.ops.folded import Addends
from rsfast.ops.graphs import CudaCapture, taped

ALIGNMENT = 256  # bytes


class Job(NamedTuple):
    batch: int
    height: int
    width: int
    has_conf: bool  # whether it ends in candidates, and not in the model's output
    threads: int


class Plan:
    """Fill `images` and any `conf`, then call it. Its result lasts until the arena's next use."""

    def __init__(self, model: Any, job: Job, device: torch.device) -> None:
        self.trace = trace = Trace(job.batch, device)
        self.conf = torch.zeros((), dtype=torch.float32, device=device) if job.has_conf else None
        self._images = trace.map(model.architecture.in_channels, job[1:3], torch.float32)
        self._result = self._trace_head(model.head, model.features(self._images))
        self._steps = _needed(trace.steps)
        self._starts, self.bytes = _packed(self._images, self._steps)
        self._replay: Callable[[], Tensor] | None = None
        self._calls = 0

    def _trace_head(self, head: Any, maps: Sequence[Map]) -> Map:
        trace, classes = (
            self.trace,
            [branch(x) for branch, x in zip(head.classes, maps, strict=True)],
        )
        boxes = list(map(self._trace_boxes, head.boxes, maps, classes))
        tables = [trace.rows(*pair) for pair in zip((boxes, classes), head.widths, strict=True)]
        empty = torch.empty(trace.batch, tables[1].shape[2], 0, device=trace.device).float()
        described, conf = head.anchored(empty, empty, [x.shape[2:] for x in maps]), self.conf
        shape = result_shape(described, head.widths[1], conf is not None)

        def finish(*maps: Tensor) -> None:
            boxes, classes, found = map(_as_table, maps)
            decode(type(described)(boxes, classes, described[2]), conf, found)

        trace.add(finish, *tables, result := trace.map(shape[2], (shape[1], 1), torch.float32))
        return result

    def _trace_boxes(self, branch: Any, x: Map, logits: Map) -> Map:
        """On a CPU, YOLO's box branch runs only around the anchors that score above `conf`."""
        trace = self.trace
        layers: list[Any] = list(branch) if type(branch) is Branch else []
        sizes = [layer.footprint[:3] for layer in layers]
        if self.conf is None or not trace.is_taped or sizes != [(3, 3, 1), (3, 3, 1), (1, 1, 1)]:
            return branch(x)
        flags, around = (trace.launchers.empty_flags(trace.batch, *x.shape[2:]) for _ in range(2))
        trace.add(trace.launchers.flag_tiles, logits, self.conf, flags, around)
        for layer, wanted in zip(layers, (around, flags, flags), strict=True):
            x = layer.with_addends(x, Addends(), wanted)
        return x

    def settle_in(self, arena: Tensor) -> None:
        def real(value: Any) -> Any:
            if isinstance(value, Addends):
                return Addends(*map(real, value))
            if not isinstance(value, Map):
                return value
            (root, offset), pitch = value.block.place(), value.block.pitch
            start = self._starts[root] // root.dtype.itemsize + offset + value.first
            strides = (root.channels * root.pixels, 1, value.shape[3] * pitch, pitch)
            return arena.view(root.dtype).as_strided(value.shape, strides, start)

        steps = [(function, [*map(real, arguments)]) for function, arguments in self._steps]
        self.images, result = real(self._images), _as_table(real(self._result))

        def run() -> Tensor:
            for function, arguments in steps:
                function(*arguments)
            return result

        self._replay = taped(run) if self.trace.is_taped else run

    def __call__(self) -> Tensor:
        assert self._replay is not None
        self._calls += 1
        if self._calls == 2 and self.images.is_cuda:  # a size that comes once repays no graph
            self._replay = _graphed(self._replay, self.images, ... if self.conf is None else SCORE)
        return self._replay()


def _graphed(run: Callable[[], Tensor], images: Tensor, column: Any) -> Callable[[], Tensor]:
    """A CUDA graph, if its first replay gives what the launches do. It leaves `images` as given."""
    given = images.clone()
    expected = run()[:, :, column].clone()
    try:
        replay = CudaCapture()(run)
        images.copy_(given)
        if torch.allclose(replay()[:, :, column], expected, 0.02, 1e-3, equal_nan=True):
            return replay
        cause = "a replay gave other results than the launches."
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
    finally:
        images.copy_(given)
    warnings.warn(f"Inference goes on without a CUDA graph, and slower: {cause}", stacklevel=2)
    return run


def _as_table(x: Tensor) -> Tensor:
    return x[:, :, :, 0].transpose(1, 2)


def _maps_in(arguments: Sequence[Any]) -> Iterator[Map]:
    for value in arguments:
        if isinstance(value, Addends):
            yield from _maps_in(value)
        elif isinstance(value, Map):
            yield value


def _needed(steps: Sequence[Step]) -> list[Step]:
    """Without those whose map nothing reads."""
    kept, read = [steps[-1]], {x.block.place()[0] for x in _maps_in(steps[-1].arguments)}
    for step in reversed(steps[:-1]):
        if not isinstance(y := step.arguments[-1], Map) or y.block.place()[0] in read:
            kept.append(step)
            read.update(x.block.place()[0] for x in _maps_in(step.arguments))
    return kept[::-1]


def _packed(images: Map, steps: Sequence[Step]) -> tuple[dict[Block, int], int]:
    """Each outermost block's start, and the arena's size. Blocks that never meet share memory."""
    lives = {images.block.place()[0]: [0, 0]}
    for index, step in enumerate(steps):
        for x in _maps_in(step.arguments):
            lives.setdefault(x.block.place()[0], [index, index])[1] = index
    sizes = {b: images.shape[0] * b.channels * b.pixels * b.dtype.itemsize for b in lives}
    starts: dict[Block, int] = {}
    placed: list[tuple[int, int, int, int]] = []  # start, end, first step, last step
    for block in sorted(lives, key=sizes.__getitem__, reverse=True):
        (born, dies), start, size = lives[block], 0, sizes[block] + -sizes[block] % ALIGNMENT
        for low, high, first, last in sorted(placed):
            if first <= dies and born <= last and low < start + size:
                start = max(start, high)
        starts[block] = start
        placed.append((start, start + size, born, dies))
    return starts, max(high for _, high, _, _ in placed)
