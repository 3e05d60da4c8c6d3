"""`for_inference`, and the module that it gives."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rsfast.data.resizing import PADDING, padded_batch
from rsfast.data.workers import map_in_lanes
from rsfast.inference.folding.layers import FoldedConv
from rsfast.inference.folding.plan import Job, Plan
from rsfast.inference.folding.replacement import fold, is_traceable
from rsfast.models import DetectionModel
from rsfast.ops import kernels
from rsfast.ops.backend import KERNEL_DTYPES, use_kernel
from rsfast.ops.checks import check_map, check_tensors
from rsfast.ops.concatenation import runs_eagerly
from rsfast.ops.decoding import SCORE, candidates_of

MOST_PLANS = 64
# A larger batch runs in parts. On a CPU, one image's maps then stay in the caches.
PIXELS_AT_ONCE = {"cpu": 640**2, "cuda": 64 * 640**2}


class Candidates(NamedTuple):
    """The anchors that score above a threshold, by image and then by anchor."""

    rows: Tensor  # (N, 6) x1, y1, x2, y2, the best score and its class
    images: Tensor  # (N,)
    anchors: Tensor  # (N,)


def candidates_in(table: Tensor, conf: float) -> Candidates:
    """From (B, anchors, 6). A score of NaN is kept, so that the caller sees it."""
    images, anchors = (~(table[:, :, SCORE] <= conf)).nonzero().unbind(1)
    return Candidates(table[images, anchors], images, anchors)


class Workspace:
    """An arena and its plans, for one caller at a time."""

    def __init__(self) -> None:
        self.arena = torch.empty(0)
        self.plans: OrderedDict[tuple[Job, str], Plan] = OrderedDict()

    def plan_for(self, model: DetectionModel, job: Job, device: torch.device) -> Plan:
        key = job, str(kernels.runs_triton(self.arena)) + kernels.instruction_set()
        if (plan := self.plans.pop(key, None)) is None:
            plan = Plan(model, job, device)
            if plan.bytes > self.arena.nbytes:
                self.plans.clear()
                self.arena = torch.empty(0)  # so that the two never exist together
                self.arena = torch.empty(plan.bytes, dtype=torch.uint8, device=device)
            plan.settle_in(self.arena)
        self.plans[key] = plan
        if len(self.plans) > MOST_PLANS:
            self.plans.popitem(last=False)
        return plan


class FoldedModel(nn.Module):
    """A detector for inference alone. Any thread may call it."""

    def __init__(self, model: DetectionModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = copy.deepcopy(model).requires_grad_(False).float(), dtype
        fold(self.model, dtype)
        self.is_traceable = is_traceable(self.model)
        self.register_buffer("anchor", next(model.parameters()).new_empty(0), persistent=False)
        self.register_load_state_dict_post_hook(FoldedModel._forget)
        self._forget()
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.get_buffer("anchor").device

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError("A folded model cannot be trained. Train the one that it came from.")
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """(B, in_channels, H, W) in 0..1 -> float32 (B, 4 + classes, anchors), with no gradient."""
        architecture = self.model.architecture
        check_map(architecture.name, images, architecture.in_channels)
        check_tensors(architecture.name, images, [self.get_buffer("anchor")], [(0,)])
        if not self._is_planned(images := images.detach()):
            return self._unplanned(images)
        parts = images.split(self._at_once(images.shape[2:]))
        found = list(map_in_lanes(self._outputs, parts, len(parts) if images.is_cpu else 1))
        return torch.cat(found) if len(found) > 1 else found[0]

    def _outputs(self, images: Tensor) -> Tensor:
        with self._planned(len(images), images.shape[2:], False) as plan:
            with torch.inference_mode():
                plan.trace.launchers.take_images(images, 1.0, 0.0, plan.images)
                found = plan()
            return found.clone()

    def candidates(self, images: Sequence[Tensor], size: Sequence[int], conf: float) -> Candidates:
        """For uint8 (in_channels, h, w) images, padded to `size`: a height and a width."""
        if not self._is_planned(torch.empty(1, dtype=torch.float32, device=self.device)):
            outputs = self._unplanned(padded_batch(images, size).to(self.device))
            return candidates_in(candidates_of(outputs), conf)
        parts, step = [], self._at_once(size)
        for first in range(0, len(images), step):
            part = images[first : first + step]
            with self._planned(len(part), size, True) as plan:
                with torch.inference_mode():
                    for image, place in zip(part, plan.images.split(1), strict=True):
                        plan.trace.launchers.take_images(image[None], 1 / 255, PADDING, place)
                    plan.conf.fill_(conf)  # type: ignore[union-attr]
                    table = plan()
                rows, owners, anchors = candidates_in(table, conf)
            parts.append(Candidates(rows, owners + first, anchors))
        return Candidates(*map(torch.cat, zip(*parts, strict=True))) if parts[1:] else parts[0]

    def _is_planned(self, images: Tensor) -> bool:
        return (
            runs_eagerly(images)
            and use_kernel(images, "cuda", self.is_traceable)
            and not images.is_meta
        )

    @torch.no_grad()
    def _unplanned(self, images: Tensor) -> Tensor:
        is_narrow = self.dtype is not torch.float32
        with torch.autocast(images.device.type, self.dtype, is_narrow, cache_enabled=False):
            return self.model(images.float())

    def _at_once(self, size: Sequence[int]) -> int:
        return max(1, PIXELS_AT_ONCE[self.device.type] // (size[0] * size[1]))

    @contextmanager
    def _planned(self, batch: int, size: Sequence[int], has_conf: bool) -> Iterator[Plan]:
        anchor = self.get_buffer("anchor")
        idle = self._idle[kernels.stream_of(anchor) if anchor.is_cuda else 0]
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            with torch.cuda.device_of(anchor):
                with torch.inference_mode():
                    job = Job(batch, size[0], size[1], has_conf, torch.get_num_threads())
                    plan = workspace.plan_for(self.model, job, anchor.device)
                yield plan
        finally:
            idle.append(workspace)

    def _forget(self, *_: Any) -> None:
        """Drops all that was made from the weights."""
        self._idle: dict[int, list[Workspace]] = defaultdict(list)  # by CUDA stream
        for layer in self.modules():
            if isinstance(layer, FoldedConv):
                layer.forget()

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._forget()
        return super()._apply(function, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_idle": defaultdict(list)}


def for_inference(model: DetectionModel, dtype: torch.dtype = torch.float32) -> FoldedModel:
    """A folded copy of a detector, with the same call and output as the model in eval mode.

    `dtype` is that of its maps and products. Its input may have any floating type, and its output
    is float32. Later changes to the model do not reach it.
    """
    if not isinstance(model, DetectionModel):
        raise TypeError(
            f"for_inference takes a model from rsfast.create_model, not a {type(model).__name__}. "
            "rsfast.accelerate takes any."
        )
    if dtype not in KERNEL_DTYPES:
        raise ValueError(f"dtype must be torch.float32, bfloat16 or float16, not {dtype}.")
    with torch.inference_mode(False), torch.no_grad():
        return FoldedModel(model, dtype)
