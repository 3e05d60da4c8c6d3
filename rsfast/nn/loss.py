"""Box losses."""

import torch
from torch import Tensor, nn

from rsfast import ops
from rsfast.ops.box_loss.options import MOMENTUM, WISE, check_reduction, options_of


class BoxLoss(nn.Module):
    """rsfast.ops.box_loss as a module. Like torch's losses, it takes the mean by default.

    For WIoU it keeps the running mean of 1 - IoU, which moves in training mode.
    """

    running_mean: Tensor | None

    def __init__(
        self,
        kind: str = "ciou",
        gamma: float | None = None,
        focus: str = "hard",
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.kind, self.gamma = kind, options_of(kind, gamma, focus).gamma
        self.focus, self.reduction = focus, reduction
        self.register_buffer("running_mean", torch.ones(()) if kind in WISE else None)

    @property
    def momentum(self) -> float:
        # Activation checkpointing repeats a call in the backward pass, with the same mean.
        repeats = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
        return MOMENTUM if self.training and not repeats else 0.0

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        options = (self.kind, self.gamma, self.focus, self.reduction)
        if self.kind not in WISE:
            return ops.box_loss(pred, target, *options)
        return ops.box_loss(
            pred, target, *options, running_mean=self.running_mean, momentum=self.momentum
        )

    def extra_repr(self) -> str:
        return (
            f"{self.kind}, gamma={self.gamma}, focus={self.focus!r}, reduction={self.reduction!r}"
        )


class FocalCIoULoss(BoxLoss):
    """RS-FeatFuseNet's box loss."""

    kind = "focal-ciou"

    def __init__(self, gamma: float = 0.5, focus: str = "hard", reduction: str = "mean") -> None:
        super().__init__(self.kind, gamma, focus, reduction)
