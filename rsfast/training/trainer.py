"""One update of a model: AdamW with warm-up and linear decay, clipping, and a weight average."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from rsfast.models import DetectionModel

LEARNING_RATE, FINAL_SHARE, WEIGHT_DECAY, LARGEST_GRADIENT = 2e-3, 0.02, 0.02, 10.0


class Trainer:
    def __init__(self, model: DetectionModel, steps: int, dtype: torch.dtype) -> None:
        self.model, self.steps, self.dtype, self.taken = model.train(), steps, dtype, 0
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.parameters = list(model.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in self.parameters if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, LEARNING_RATE, fused=True)
        self.averaged, self.live = (
            [t for t in m.state_dict().values() if t.is_floating_point()]
            for m in (self.average, model)
        )

    def step(self, images: Tensor, targets: Tensor) -> dict[str, float]:
        """Update the model on one batch, and return its losses."""
        with torch.autocast(images.device.type, torch.bfloat16, self.dtype is torch.bfloat16):
            losses = self.model(images, targets)
        terms = torch.stack(list(losses.values()))
        self.optimiser.zero_grad()
        terms.sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, LARGEST_GRADIENT, foreach=True)
        values = torch.cat([terms.detach(), norm[None]]).tolist()
        if not all(map(math.isfinite, values)):
            raise FloatingPointError(
                f"The loss or its gradient is not finite at step {self.taken + 1}. "
                "The weights saved so far are sound."
            )

        self.taken += 1
        warm_up = min(1.0, self.taken / min(300, max(1, self.steps // 10)))
        decay = 1 - (1 - FINAL_SHARE) * (self.taken - 1) / self.steps
        for group in self.optimiser.param_groups:
            group["lr"] = LEARNING_RATE * warm_up * decay
        self.optimiser.step()
        # The average reaches back over about a twentieth of the steps so far.
        torch._foreach_lerp_(self.averaged, self.live, max(20 / (19 + self.taken), 1e-4))
        return dict(zip(losses, values, strict=False))
