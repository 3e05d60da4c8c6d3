"""YOLOv8's anchor-free head."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rsfast import ops
from rsfast.models.detector import Sizes, per_anchor
from rsfast.nn import ConvBNAct
from rsfast.ops.detection_loss.predictions import BOX_WIDTH, Level, Predictions


class Head(nn.Module):
    """A box branch and a class branch on each map."""

    def __init__(
        self,
        widths: Sequence[int],
        strides: Sequence[int],
        num_classes: int,
        class_width: int | None = None,
    ) -> None:
        super().__init__()
        self.strides, self.widths = tuple(strides), (BOX_WIDTH, num_classes)
        class_width = class_width or max(widths[0], min(num_classes, 100))
        self.boxes = nn.ModuleList(_branch(width, BOX_WIDTH, BOX_WIDTH, 2.0) for width in widths)
        # The class bias expects five objects on each level of a 640 px image.
        self.classes = nn.ModuleList(
            _branch(
                width, class_width, num_classes, math.log(5 / num_classes / (640 / stride) ** 2)
            )
            for width, stride in zip(widths, strides, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> Predictions:
        boxes, classes = per_anchor(self, maps)
        return self.anchored(boxes, classes, [x.shape[2:] for x in maps])

    def anchored(self, boxes: Tensor, classes: Tensor, sizes: Sizes) -> Predictions:
        levels = [Level(s, *size) for s, size in zip(self.strides, sizes, strict=True)]
        return Predictions(boxes, classes, levels)


class Branch(nn.Sequential):
    """Blocks, then a bare convolution."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = ops.convolution(x, layer) if isinstance(layer, nn.Conv2d) else layer(x)
        return x


def _branch(in_channels: int, width: int, outputs: int, bias: float) -> Branch:
    last = nn.Conv2d(width, outputs, 1)
    last.bias = nn.Parameter(torch.full((outputs,), bias))
    return Branch(ConvBNAct(in_channels, width, 3), ConvBNAct(width, width, 3), last)
