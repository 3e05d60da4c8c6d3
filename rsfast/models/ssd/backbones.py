"""SSD's backbones: an ImageNet network, then extra stages up to six levels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rsfast.models.imagenet import Standardise, adopted, timm_network
from rsfast.nn import SAM
from rsfast.nn.blocks import Conv
from rsfast.ops.concatenation import fork

# Of the third level to the sixth: the width, and the stride and padding of a 3x3 convolution.
EXTRAS = ((512, 2, 1), (256, 2, 1), (256, 1, 0), (256, 1, 0))


class Trunk(NamedTuple):
    stages: Sequence[Sequence[nn.Module]]  # that end at strides 8, 16 and perhaps 32
    widths: Sequence[int]


class Backbone(nn.Module):
    """Images -> six maps. With `sam`, the first passes SAM before anything else reads it."""

    def __init__(self, trunk: Trunk, sam: bool) -> None:
        super().__init__()
        self.widths = list(trunk.widths)
        self.stages = nn.ModuleList(nn.Sequential(*layers) for layers in trunk.stages)
        self.sam = SAM(self.widths[0]) if sam else nn.Identity()
        self.extras = nn.ModuleList()
        for width, stride, padding in EXTRAS[len(self.widths) - 2 :]:
            narrow = _fresh(self.widths[-1], width // 2, 1)
            self.extras.append(nn.Sequential(narrow, _fresh(width // 2, width, 3, stride, padding)))
            self.widths.append(width)

    def forward(self, images: Tensor) -> list[Tensor]:
        first, *later = (*self.stages, *self.extras)
        maps = [self.sam(first(images))]
        for stage in later:
            maps.append(stage(maps[-1]))
        return maps


def _fresh(*sizes: Any) -> Conv:
    conv = nn.Conv2d(*sizes)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    conv.bias = nn.Parameter(torch.zeros(conv.out_channels))
    return Conv(conv, relu=True)


def vgg16(bands: int, pretrained: bool) -> Trunk:
    """To conv4_3, then to fc7. As in SSD, fc6 and fc7 are convolutions of a quarter the width."""
    # Without weights to load, its classifier of 120 million parameters is not worth building.
    network = timm_network(
        "vgg16", bands, pretrained, **({} if pretrained else {"mlp_ratio": 1 / 4096})
    )
    layers: list[nn.Module] = [Standardise(bands)]
    for layer in network.features[:-1]:
        if isinstance(layer, nn.Conv2d):
            layers.append(Conv(layer, relu=True))
        elif isinstance(layer, nn.MaxPool2d):
            layers.append(nn.MaxPool2d(2, ceil_mode=True))  # which takes 75 px to 38
    fc6, fc7 = _fresh(512, 1024, 3, 1, 6, 6), _fresh(1024, 1024, 1)
    if pretrained:
        first, second = network.pre_logits.fc1, network.pre_logits.fc2
        fc6.conv.load_state_dict(
            {"weight": first.weight[::4, :, ::3, ::3], "bias": first.bias[::4]}
        )
        fc7.conv.load_state_dict({"weight": second.weight[::4, ::4], "bias": second.bias[::4]})
    return Trunk([layers[:-4], [*layers[-4:], nn.MaxPool2d(3, 1, 1), fc6, fc7]], (512, 1024))


class BasicBlock(nn.Module):
    """One of timm's ResNet blocks."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.first = adopted(block.conv1, block.bn1, block.act1)
        self.second = adopted(block.conv2, block.bn2, block.act2)
        self.shortcut: nn.Module = nn.Identity()
        if block.downsample is not None:
            conv, norm = block.downsample
            self.shortcut = adopted(conv, norm, nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        x, beside = fork(x)
        return self.second(self.first(x), self.shortcut(beside), residual_first=True)


def resnet18(bands: int, pretrained: bool) -> Trunk:
    network = timm_network("resnet18", bands, pretrained)
    stem = [Standardise(bands), adopted(network.conv1, network.bn1, network.act1), network.maxpool]
    groups = (network.layer1, network.layer2, network.layer3, network.layer4)
    first, second, *later = ([BasicBlock(block) for block in group] for group in groups)
    return Trunk([[*stem, *first, *second], *later], (128, 256, 512))


BACKBONES = {"vgg16": vgg16, "resnet18": resnet18}
