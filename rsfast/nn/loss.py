"""Box losses."""

from torch import Tensor, nn

from rsfast import ops
from rsfast.ops.focal_ciou import check_options


class FocalCIoULoss(nn.Module):
    """rsfast.ops.focal_ciou_loss as a module. Like torch's losses, it takes the mean by default."""

    def __init__(self, gamma: float = 0.5, focus: str = "hard", reduction: str = "mean") -> None:
        super().__init__()
        check_options(gamma, focus, reduction)
        self.gamma = gamma
        self.focus = focus
        self.reduction = reduction

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return ops.focal_ciou_loss(pred, target, self.gamma, self.focus, self.reduction)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, focus={self.focus!r}, reduction={self.reduction!r}"
