"""Muon for the matrices between maps, and AdamW for the other parameters."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rsfast.models import DetectionModel
from rsfast.ops.graphs import Capture
from rsfast.training.muon import Directions

WEIGHT_DECAY = 0.05
NARROWEST = 16  # of a matrix for Muon


class Optimiser(torch.optim.AdamW):
    """Each group's `peak_lr` is for a schedule to scale. Both kinds of state have `exp_avg`."""

    def __init__(self, model: DetectionModel, capture: Capture | None = None) -> None:
        outputs = {p for layer in model.last_layers().values() for p in layer.parameters()}
        groups: dict[tuple[float, bool, bool], list[nn.Parameter]] = defaultdict(list)
        for parameters, rate in model.learning_rates():
            for p in parameters:
                is_wide = p.dim() > 1 and min(p.shape[:2]) >= NARROWEST
                groups[rate, p.dim() > 1, is_wide and p not in outputs].append(p)
        super().__init__(
            [
                {
                    "params": own,
                    "peak_lr": rate,
                    "weight_decay": WEIGHT_DECAY * decays,
                    "muon": muon,
                }
                for (rate, decays, muon), own in groups.items()
            ],
            fused=True,
        )
        matrices = [p for group in self.param_groups if group["muon"] for p in group["params"]]
        self.directions = Directions(matrices, capture)
        self._step_supports_amp_scaling = False  # so GradScaler skips the whole of a step

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        self._muon_step()

    def restore(self, parameters: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> None:
        """From tensors named as `exp_avg/neck.fine.weight`. Muon can go on from AdamW's state."""
        by_muon, self.directions.replay = self.directions.found, None
        for name, p in parameters.items():
            if f"exp_avg/{name}" not in stored:  # under loss scaling, every step may be skipped
                continue
            state = self.state[p]
            for key in ["exp_avg"] if p in by_muon else ["exp_avg", "exp_avg_sq"]:
                state[key] = torch.empty_like(p).copy_(stored[f"{key}/{name}"])  # in its layout
            if p not in by_muon:
                state["step"] = stored[f"step/{name}"].to(p.device, copy=True)

    def _muon_step(self) -> None:
        for p in self.directions.parameters:
            if not self.state[p]:
                self.state[p]["exp_avg"] = torch.zeros_like(p)
        self.directions.update([self.state[p]["exp_avg"] for p in self.directions.parameters])
        for group in self.param_groups:
            if group["muon"]:
                own, rate = group["params"], group["lr"]
                torch._foreach_mul_(own, 1 - rate * group["weight_decay"])
                torch._foreach_add_(own, [self.directions.found[p] for p in own], alpha=-rate)
