"""timm's ImageNet networks. Their layers are moved into rsfast's blocks, to run on its kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from rsfast.models.hollow import hollow
from rsfast.nn import ConvBNAct

WEIGHTS = {"vgg16": "tv_in1k", "resnet18": "a1_in1k", "mobilenetv3_small_100": "lamb_in1k"}
RGB_MEAN, RGB_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ACTIVATIONS = {nn.ReLU: "relu", nn.Hardswish: "hardswish", nn.Identity: "identity"}


def timm_network(name: str, bands: int, pretrained: bool, **options: Any) -> Any:
    import timm  # which takes seconds, and most models do without

    return timm.create_model(f"{name}.{WEIGHTS[name]}", pretrained, in_chans=bands, **options)


class Standardise(nn.Module):
    """As ImageNet weights expect. With other than three bands, each counts as grey."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, bands: int) -> None:
        super().__init__()
        for name, rgb in (("mean", RGB_MEAN), ("deviation", RGB_DEVIATION)):
            self.register_buffer(name, torch.tensor(rgb if bands == 3 else [sum(rgb) / 3] * bands))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean[:, None, None]) / self.deviation[:, None, None]


def adopted(conv: nn.Conv2d, norm: nn.BatchNorm2d, activation: nn.Module) -> ConvBNAct:
    """A block of these layers. timm's norms may be a subclass, which the kernels would pass by."""
    with hollow():
        block = ConvBNAct(1, 1, activation=_ACTIVATIONS[type(activation)])
    block.conv, block.bn = conv, nn.BatchNorm2d(norm.num_features, norm.eps, norm.momentum)
    block.bn.load_state_dict(norm.state_dict(), assign=True)
    return block
