"""The parallel feature enhancement module of RS-FeatFuseNet."""

from torch import Tensor, nn

from rsfast import ops


class PFEM(nn.Module):
    """A 1x1 branch, a 3x3 branch and the gated input, summed. (B, C, H, W) -> (B, C, H, W).

    `eps` and `momentum` are those of its three batch norms; the defaults are YOLOv8's.
    """

    def __init__(self, channels: int, *, eps: float = 1e-3, momentum: float | None = 0.03) -> None:
        super().__init__()
        self.conv1x1 = nn.Conv2d(channels, channels, 1, bias=False)
        self.bn1x1 = nn.BatchNorm2d(channels, eps, momentum)
        self.conv3x3 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn3x3 = nn.BatchNorm2d(channels, eps, momentum)
        self.bn_gate = nn.BatchNorm2d(channels, eps, momentum)
        self.gate = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        first, second = ops.pfem_branches(x, self.conv1x1, self.conv3x3)
        return ops.pfem_gate(x, first, second, (self.bn_gate, self.bn1x1, self.bn3x3), self.gate)
