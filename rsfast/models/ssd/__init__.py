"""SSD, and FESSD, which adds SAM, SFE, FPAM, DFE and the focal loss to it."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast import ops
from rsfast.models.architecture import Architecture
from rsfast.models.detector import LARGEST_SIZE, DetectionModel
from rsfast.models.ssd.backbones import BACKBONES, Backbone
from rsfast.models.ssd.head import Head
from rsfast.nn import DFE, FPAM, SFE
from rsfast.ops.multibox_loss.predictions import PriorPredictions

FOCAL_GAMMA, NEGATIVES_A_MATCH = 2.0, 3
# Each module and its levels, in the order that they apply. The last level is a single cell.
PLACES = {"sfe": (SFE, (0, 1)), "fpam": (FPAM, (0,)), "dfe": (DFE, (2, 3, 4))}
# Of the backbone, and of the rest. VGG has no norms, so it keeps the paper's low rate.
LEARNING_RATES = {"vgg16": (1e-4, 5e-4), "resnet18": (2e-3, 5e-3)}


class L2Norm(nn.Module):
    """Gives each position a length of 1, then each channel a learned scale."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), 20.0))

    def forward(self, x: Tensor) -> Tensor:
        exact = x.to(torch.promote_types(x.dtype, torch.float32))
        return (F.normalize(exact, dim=1) * self.weight[:, None, None]).to(x.dtype)


class SsdModel(DetectionModel):
    LOSS_NAMES = ("box", "cls")
    IMGSZ = LEAST_SIDE = 300
    NMS_IOU = 0.45  # SSD's. Every prior that overlaps an object by half learns to find it.
    HAS_BACKGROUND = True
    TRAINING_SIZES = range(LEAST_SIDE, LARGEST_SIZE + 1)

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        super().__init__(architecture)
        if architecture.backbone not in BACKBONES:
            raise ValueError(
                f"The backbone must be {' or '.join(BACKBONES)}, not {architecture.backbone!r}."
            )
        variant, self.rates = architecture.variant, LEARNING_RATES[architecture.backbone]
        trunk = BACKBONES[architecture.backbone](architecture.in_channels, pretrained)
        self.backbone = Backbone(trunk, "sam" in variant.modules)
        self.neck = nn.ModuleList()
        for level, width in enumerate(self.backbone.widths):
            layers = OrderedDict[str, nn.Module]({} if level else {"norm": L2Norm(width)})
            for name, (module, levels) in PLACES.items():
                if name in variant.modules and level in levels:
                    layers[name] = module(width)
            self.neck.append(nn.Sequential(layers))
        self.head = Head(self.backbone.widths, architecture.num_classes)
        self.negatives = None if variant.focal else NEGATIVES_A_MATCH

    def features(self, images: Tensor) -> list[Tensor]:
        if images.shape[2] < self.LEAST_SIDE or images.shape[3] < self.LEAST_SIDE:
            raise ValueError(
                f"{self.architecture.name} needs images of at least {self.LEAST_SIDE} px a side, "
                f"not {tuple(images.shape[2:])}."
            )
        return [layers(x) for layers, x in zip(self.neck, self.backbone(images), strict=True)]

    def losses(self, predictions: PriorPredictions, targets: Tensor) -> Tensor:
        return ops.multibox_loss(*predictions, targets, self.architecture.gamma, self.negatives)

    def learning_rates(self) -> list[tuple[list[nn.Parameter], float]]:
        stages = list(self.backbone.stages.parameters())
        slow = set(stages)
        rest = [p for p in self.parameters() if p not in slow]
        return list(zip((stages, rest), self.rates, strict=True))
