"""Updates a model: AdamW with warm-up and linear decay, clipping, and a weight average."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from rsfast.models import DetectionModel
from rsfast.ops.backend import current_backend
from rsfast.training.gradients import Gradients
from rsfast.training.graphs import CudaCapture, ReplayedGradients

FINAL_SHARE, WEIGHT_DECAY, LARGEST_GRADIENT = 0.02, 0.02, 10.0
STEPS_A_GPU_READ = 32  # reading the losses waits for the GPU, and leaves it idle


class Trainer:
    def __init__(
        self, model: DetectionModel, steps: int, dtype: torch.dtype, *, graphs: bool = True
    ) -> None:
        self.model, self.steps, self.taken = model.train(), steps, 0
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.parameters = list(model.parameters())
        self.device = self.parameters[0].device
        groups: list[dict[str, Any]] = []
        for parameters, rate in model.learning_rates():
            for decay, is_matrix in ((WEIGHT_DECAY, True), (0.0, False)):
                members = [p for p in parameters if (p.dim() > 1) is is_matrix]
                groups.append({"params": members, "weight_decay": decay, "peak_lr": rate})
        self.optimiser = torch.optim.AdamW(groups, fused=True)
        # The losses are means, and their gradients start large: more would waste steps on overflow.
        self.scaler = torch.GradScaler(self.device.type, 2.0**10, enabled=dtype is torch.float16)
        eager = Gradients(model, dtype, self.scaler)
        self.gradients: Callable[[Tensor, Tensor], Tensor] = eager
        if graphs and self.device.type == "cuda" and current_backend() != "reference":
            self.gradients = ReplayedGradients(eager, CudaCapture())
        self.fresh_norms = [
            m for m in model.modules() if isinstance(m, nn.BatchNorm2d) and _is_fresh(m)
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
        """Returns the losses, then the gradient's norm, and reads nothing on the host."""
        losses = self.gradients(images, targets)
        while self.fresh_norms:
            _forget_initial_statistics(self.fresh_norms.pop())
        self.scaler.unscale_(self.optimiser)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, LARGEST_GRADIENT, foreach=True)

        self.taken += 1
        warm_up = min(1.0, self.taken / min(300, max(1, self.steps // 10)))
        decay = 1 - (1 - FINAL_SHARE) * (self.taken - 1) / self.steps
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak_lr"] * warm_up * decay
        self.scaler.step(self.optimiser)
        self.scaler.update()
        # The average reaches back over about a twentieth of the steps so far.
        torch._foreach_lerp_(self.averaged, self.live, max(20 / (19 + self.taken), 1e-4))
        return torch.cat([losses, norm[None]])


def _is_fresh(norm: Any) -> bool:
    return bool((norm.running_var == 1).all() and not norm.running_mean.any())


def _forget_initial_statistics(norm: Any) -> None:
    """After its first batch, leave a norm with that batch's statistics alone.

    Otherwise the initial variance of 1 swamps the true one for some 200 steps, and until then the
    model finds nothing in eval mode.
    """
    norm.running_mean.div_(norm.momentum)
    norm.running_var.sub_(1 - norm.momentum).div_(norm.momentum).clamp_(min=0)
