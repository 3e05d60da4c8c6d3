"""The hosts' backbones."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from rsfast.models.imagenet import Standardise, adopted, timm_network
from rsfast.models.yolo.blocks import Residual
from rsfast.nn import SPPF, C2f, ConvBNAct


class Backbone(nn.Module):
    """Images -> maps at strides 4, 8, 16 and 32, of these widths."""

    def __init__(self, stages: Sequence[Sequence[nn.Module]], widths: Sequence[int]) -> None:
        super().__init__()
        self.stem, self.fine, self.middle, self.coarse = (nn.Sequential(*s) for s in stages)
        self.widths = tuple(widths)

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for stage in (self.stem, self.fine, self.middle, self.coarse):
            maps.append(x := stage(x))
        return maps


def darknet(
    bands: int,
    widths: Sequence[int],
    depths: Sequence[int] = (1, 2, 2, 1),
    block: Callable[..., nn.Module] = C2f,
    halving: Callable[..., nn.Module] = ConvBNAct,
    first_size: int = 3,
) -> Backbone:
    """YOLOv8's by default. Each stage halves its map, doubles its width, and has one block."""
    first = ConvBNAct(bands, widths[0] // 2, first_size, 2)
    first.conv.padding = ((first_size - 1) // 2,) * 2  # an even kernel too must halve the map
    stages = [
        [halving(width // 2, width, 3, 2), block(width, width, depth, shortcut=True)]
        for width, depth in zip(widths, depths, strict=True)
    ]
    stages[0].insert(0, first)
    stages[-1].append(SPPF(widths[-1], widths[-1]))
    return Backbone(stages, widths)


def tiny_darknet(bands: int) -> Backbone:
    first = ConvBNAct(bands, 16, 3)
    second, *stages = (
        [nn.MaxPool2d(2, ceil_mode=True), ConvBNAct(*pair, 3)]
        for pair in pairwise((16, 32, 64, 128, 256, 512))
    )
    stages[0] = [first, *second, *stages[0]]
    stages[-1] += [nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1), ConvBNAct(512, 1024, 3)]
    return Backbone(stages, (64, 128, 256, 1024))


def mobilenetv3(bands: int, pretrained: bool = False) -> Backbone:
    """timm's MobileNetV3-Small, without the widening before its classifier."""
    network = timm_network("mobilenetv3_small_100", bands, pretrained)
    blocks = [[_mobile_block(block) for block in group] for group in network.blocks[:5]]
    first = [Standardise(bands), adopted(network.conv_stem, network.bn1, network.bn1.act)]
    stages: list[Sequence[nn.Module]] = [
        [*first, *blocks[0]],
        blocks[1],
        blocks[2] + blocks[3],
        blocks[4],
    ]
    return Backbone(stages, (16, 24, 48, 96))


def _mobile_block(block: Any) -> Residual:
    """Its convolutions, each with the norm that follows, and its squeeze-excitation."""
    layers = [layer for layer in block.children() if not isinstance(layer, nn.Identity)]
    found: list[nn.Module] = []
    while layers:
        layer = layers.pop(0)
        if isinstance(layer, nn.Conv2d):
            norm = layers.pop(0)
            layer = adopted(layer, norm, norm.act)
        found.append(layer)
    return Residual(*found, shortcut=block.has_skip)
