"""Times rsfast beside plain PyTorch. Contenders take turns in one process; medians are quoted."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from rsfast.diagnostics.cases import FORMATS, TARGET_CASES, Case, laid_out, model_case
from rsfast.inference import for_inference
from rsfast.ops import use_backend
from rsfast.ops.devices import DTYPES, seeded
from rsfast.ops.tuning import keeping_freed_memory
from rsfast.training.memory import saved_bytes

GPU_SHARE = 0.1  # of a CPU's time in a race. A GPU still takes more steps.


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype = torch.float32
    training: bool = True  # forward plus backward, else forward in eval mode without gradients


def plan(
    model: str | None,
    backbone: str | None,
    batch: int,
    imgsz: int | None,
    device: torch.device,
    precision: str,
) -> list[tuple[Case, Setting]]:
    """The ops at their target shapes, or a detector on one image and on a training batch."""
    if precision not in DTYPES:
        raise ValueError(f"precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
    training, inference = (Setting(device, DTYPES[precision], mode) for mode in (True, False))
    if model is None:
        return [(case, training) for case in TARGET_CASES]
    return [
        (model_case(model, 1, imgsz, with_targets=False, backbone=backbone), inference),
        (model_case(model, batch, imgsz, with_targets=True, backbone=backbone), training),
    ]


def _as_tensor(output: Any) -> Tensor:
    """A detector returns its losses by name."""
    return torch.stack(list(output.values())).sum() if isinstance(output, dict) else output


class Contender:
    """One way to run a case: "fused", "eager" or "compiled", in one memory format."""

    def __init__(self, case: Case, setting: Setting, way: str, layout: str) -> None:
        self.setting, self.way, self.layout, self.device = setting, way, layout, setting.device
        self.backend = "fused" if way == "fused" else "reference"
        with seeded(0):
            module, inputs = case.module(), case.inputs()
        # Ops run wholly in the dtype. Models run under autocast, as they are trained.
        self.autocast = case.plain is None and setting.dtype != torch.float32
        dtype = torch.float32 if self.autocast else setting.dtype
        self.module = module.to(setting.device, dtype).train(setting.training)
        self.module.to(memory_format=FORMATS[layout])
        self.inputs = [
            laid_out(t.detach().to(setting.device, dtype), layout).requires_grad_(t.requires_grad)
            for t in inputs
        ]
        self.leaves = [t for t in (*self.inputs, *self.module.parameters()) if t.requires_grad]
        self.call: Callable[..., Any] = self.module
        if way != "fused" and case.plain is not None:
            self.call = partial(case.plain, self.module)
        if way == "fused" and case.folds:
            self.call, self.autocast = for_inference(cast(Any, module), setting.dtype), False
        if way == "compiled":
            self.call = torch.compile(self.call, dynamic=False)
        self.upstream: Tensor | None = None

    def forward(self) -> Any:
        if not self.autocast:
            return self.call(*self.inputs)
        with torch.autocast(self.setting.device.type, self.setting.dtype):
            return self.call(*self.inputs)

    def step(self) -> None:
        y = self.forward()
        if self.setting.training:
            y = _as_tensor(y)
            if self.upstream is None:
                self.upstream = torch.randn_like(y)  # dense, and laid out as the output is
            torch.autograd.grad(y, self.leaves, self.upstream)
        if self.setting.device.type == "cuda":
            torch.cuda.synchronize(self.setting.device)

    def run(self, seconds: float, at_least: int) -> list[float]:
        """Call `step` for this long. Returns each call's seconds."""
        times: list[float] = []
        with use_backend(self.backend), torch.set_grad_enabled(self.setting.training):
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline or len(times) < at_least:
                self.step()
                times.append(time.perf_counter() - start)
        return times

    def saved_bytes(self) -> int:
        with use_backend(self.backend):
            return saved_bytes(self.module, self.forward)


# Page faults come and go with the heap's history, and cost eager PyTorch more than the kernels.
@keeping_freed_memory()
def race(contenders: Mapping[str, Contender], seconds: float) -> dict[str, float]:
    """Each contender's median milliseconds, over five turns that take about `seconds` in all."""
    for contender in contenders.values():
        contender.run(0, at_least=3)  # CUDA graphs are made at the second or third call
    if contender.device.type == "cuda":
        seconds *= GPU_SHARE
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(5):
        for name, contender in contenders.items():
            times[name] += contender.run(seconds / 5 / len(contenders), at_least=1)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def _convolution_gradient_flops(dy: Any, _x: Any, weight: Any, *options: Any, **_: Any) -> int:
    """From shapes. torch's own formula counts a grouped convolution as a dense one."""
    return 2 * math.prod(dy) * math.prod(weight[1:]) * sum(options[-1][:2])


def count_gflops(case: Case, training: bool) -> float:
    """The reference's convolutions and matrix products, at two operations a multiply-add."""
    module, inputs = case.module().train(training), case.inputs()
    formulas = {torch.ops.aten.convolution_backward: _convolution_gradient_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with use_backend("reference"), counter:
        y = module(*inputs)
        if training:
            _as_tensor(y).sum().backward()
    return counter.get_total_flops() / 1e9


@dataclass(frozen=True)
class Comparison:
    title: str
    training: bool
    fused_ms: dict[str, float]  # by memory format
    peer_ms: dict[str, float]  # by way and memory format
    fused_saved_mb: float
    eager_saved_mb: float
    gflops: float

    @property
    def fastest_peer(self) -> str:
        return min(self.peer_ms, key=self.peer_ms.__getitem__)

    def speed_up(self, layout: str = "channels-last") -> float:
        """Over the fastest peer, whatever its memory format."""
        return self.peer_ms[self.fastest_peer] / self.fused_ms[layout]


def compare(
    case: Case,
    setting: Setting,
    *,
    compiled: bool = False,
    seconds: float = 2.0,
    peer: Case | None = None,
) -> Comparison:
    """Race the kernels against eager PyTorch and, if `compiled`, torch.compile.

    These run `peer`, if there is one, in place of the case's own plain form.
    """
    if compiled:
        torch.compiler.reset()  # past its limit of recompilations it would fall back to eager
    contenders = {}
    for way in ("fused", "eager", "compiled")[: 3 if compiled else 2]:
        own = case if way == "fused" else peer or case
        # rsfast's models choose their own format, and boxes have none.
        has_formats = len(own.shape) == 4 and (own.plain or own is peer)
        for layout in FORMATS if has_formats else ["channels-last"]:
            name = f"{way} {layout}" if has_formats else way
            contenders[name] = Contender(own, setting, way, layout)
    medians = race(contenders, seconds)
    saved = {
        way: min(c.saved_bytes() for c in contenders.values() if c.way == way) / 1e6
        if setting.training
        else 0.0
        for way in ("fused", "eager")
    }
    return Comparison(
        case.title,
        setting.training,
        {c.layout: medians[name] for name, c in contenders.items() if c.way == "fused"},
        {name: medians[name] for name, c in contenders.items() if c.way != "fused"},
        saved["fused"],
        saved["eager"],
        count_gflops(case, setting.training),
    )
