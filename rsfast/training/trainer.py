"""Updates a model: the optimiser with warm-up and linear decay, clipping, and a weight average."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from rsfast.models import DetectionModel
from rsfast.ops.backend import current_backend
from rsfast.ops.graphs import CudaCapture
from rsfast.processes import ALONE, Processes
from rsfast.training.gradients import Gradients
from rsfast.training.graphs import ReplayedGradients
from rsfast.training.optimiser import Optimiser

FINAL_SHARE, LARGEST_GRADIENT = 0.02, 10.0
STEPS_A_GPU_READ = 32  # reading the losses waits for the GPU, and leaves it idle
LIVE, AVERAGE, SCALER = "live", "average", "scaler"  # parts of a snapshot, beside the optimiser's


class Trainer:
    def __init__(
        self,
        model: DetectionModel,
        steps: int,
        dtype: torch.dtype,
        *,
        graphs: bool = True,
        processes: Processes = ALONE,
        pace: float = 1.0,
    ) -> None:
        """`pace` multiplies the model's learning rates."""
        if processes.joined:
            model.load_state_dict(processes.follow(_on_host(model.state_dict())))
        self.processes = processes
        self.model, self.steps, self.taken = model.train(), steps, 0
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.device = next(model.parameters()).device
        graphs = graphs and self.device.type == "cuda" and current_backend() != "reference"
        self.optimiser, self.pace = Optimiser(model, CudaCapture() if graphs else None), pace
        # The losses are means, and their gradients start large: more would waste steps on overflow.
        self.scaler = torch.GradScaler(self.device.type, 2.0**10, enabled=dtype is torch.float16)
        eager = Gradients(model, dtype, self.scaler)
        self.flat_gradients = eager.flat
        self.statistics = [b for name, b in model.named_buffers() if "running_" in name]
        self.gradients: Callable[[Tensor, Tensor], Tensor] = eager
        if graphs:
            self.gradients = ReplayedGradients(eager, CudaCapture())
        self.fresh_norms = [
            m
            for m in model.modules()
            if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm) and _is_fresh(m)
        ]
        self.averaged, self.live = (
            [t for t in m.state_dict().values() if t.is_floating_point()]
            for m in (self.average, model)
        )

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[dict[str, float]]:
        """Take a step on each batch, and give its losses. Any that is not finite is an error."""
        steps = (self.step(images, targets) for images, targets in batches)
        while found := list(islice(steps, STEPS_A_GPU_READ if self.device.type == "cuda" else 1)):
            for number, values in enumerate(
                torch.stack(found).tolist(), self.taken - len(found) + 1
            ):
                # Under loss scaling, a step whose gradient overflows is skipped.
                if not all(map(math.isfinite, values[:-1] if self.scaler.is_enabled() else values)):
                    raise FloatingPointError(
                        f"The loss or its gradient is not finite at step {number}. "
                        "The weights saved so far are sound."
                    )
                yield dict(zip(self.model.LOSS_NAMES, values, strict=False))

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        """Returns the losses, then the gradient's norm. Only loss scaling reads on the host."""
        losses = self.gradients(images, targets)
        while self.fresh_norms:
            _forget_initial_statistics(self.fresh_norms.pop())
        if self.processes.joined:
            losses = self._averaged_over_processes(losses)
        self.scaler.unscale_(self.optimiser)
        norm = self.flat_gradients.square().sum().sqrt()  # a CPU's `norm` is less exact
        # A NaN would stay in the gaps between the gradients, and spoil every later norm.
        self.flat_gradients *= (LARGEST_GRADIENT / norm).nan_to_num(1).clamp(max=1)

        self.taken += 1
        warm_up = min(1.0, self.taken / min(300, max(1, self.steps // 10)))
        decay = 1 - (1 - FINAL_SHARE) * (self.taken - 1) / self.steps
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak_lr"] * self.pace * warm_up * decay
        self.scaler.step(self.optimiser)
        self.scaler.update()
        # The average reaches back over about a twentieth of the steps so far.
        torch._foreach_lerp_(self.averaged, self.live, max(20 / (19 + self.taken), 1e-4))
        return torch.cat([losses, norm[None]])

    def snapshot(self) -> dict[str, Tensor]:
        """Copies, on the host, of all that later steps depend on, but for the number taken."""
        parts = {LIVE: self.model.state_dict(), AVERAGE: self.average.state_dict()}
        for name, parameter in self.model.named_parameters():
            for key, value in self.optimiser.state.get(parameter, {}).items():
                parts.setdefault(key, {})[name] = value
        parts[SCALER] = {key: torch.tensor(v) for key, v in self.scaler.state_dict().items()}
        return _on_host({f"{p}/{name}": t for p, own in parts.items() for name, t in own.items()})

    def restore(self, snapshot: dict[str, Tensor], taken: int) -> None:
        self.taken, self.fresh_norms = taken, []
        self.model.load_state_dict(part_of(snapshot, LIVE))
        self.average.load_state_dict(part_of(snapshot, AVERAGE))
        self.optimiser.restore(dict(self.model.named_parameters()), snapshot)
        if scaler := part_of(snapshot, SCALER):
            self.scaler.load_state_dict({key: value.item() for key, value in scaler.items()})

    def _averaged_over_processes(self, losses: Tensor) -> Tensor:
        """With the running statistics too, so that all the processes hold one model."""
        self.processes.average(self.flat_gradients)
        shared = [losses, *self.statistics]
        self.processes.average(flat := parameters_to_vector(shared))
        parts = flat.split([t.numel() for t in shared])
        torch._foreach_copy_(shared, [p.view_as(t) for p, t in zip(parts, shared, strict=True)])
        return losses


def part_of(snapshot: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    prefix = f"{part}/"
    return {n.removeprefix(prefix): t for n, t in snapshot.items() if n.startswith(prefix)}


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    copies = {name: t.to("cpu", non_blocking=True, copy=True) for name, t in tensors.items()}
    if any(t.is_cuda for t in tensors.values()):
        torch.cuda.synchronize()
    return copies


def _is_fresh(norm: Any) -> bool:
    return bool((norm.running_var == 1).all() and not norm.running_mean.any())


def _forget_initial_statistics(norm: Any) -> None:
    """After its first batch, leave a norm with that batch's statistics alone.

    Otherwise the initial variance of 1 swamps the true one for some 200 steps, and until then the
    model finds nothing in eval mode.
    """
    norm.running_mean.div_(norm.momentum)
    norm.running_var.sub_(1 - norm.momentum).div_(norm.momentum).clamp_(min=0)
