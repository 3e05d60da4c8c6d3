"""YOLOv8n and RS-FeatFuseNet, which adds PFEM, ESHA and Focal-CIoU to it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from rsfast import ops
from rsfast.models.head import Head
from rsfast.nn import ESHA, SPPF, C2f, ConvBNAct
from rsfast.ops.checks import check_map
from rsfast.ops.concatenation import upsample_onto

WIDTHS, STRIDES = (64, 128, 256), (8, 16, 32)
LOSS_NAMES = ("box", "cls", "dfl")


@dataclass(frozen=True)
class Variant:
    pfem: bool = False
    esha: bool = False
    gamma: float = 0.0  # of the box loss; 0 is plain CIoU


VARIANTS = {
    "rs-featfusenet": Variant(pfem=True, esha=True, gamma=0.5),
    "yolov8n": Variant(),
    "yolov8n-esha": Variant(esha=True),
    "yolov8n-pfem": Variant(pfem=True),
}
MODEL_NAMES = tuple(VARIANTS)


@dataclass(frozen=True)
class Architecture:
    """The arguments of `create_model`. A weights file stores them all."""

    name: str
    num_classes: int
    in_channels: int
    esha_residual: bool


class Backbone(nn.Module):
    """Images -> maps at strides 8, 16 and 32."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()

        def stage(width: int, depth: int) -> list[nn.Module]:
            return [ConvBNAct(width // 2, width, 3, 2), C2f(width, width, depth, shortcut=True)]

        fine, middle, coarse = WIDTHS
        self.stem = nn.Sequential(ConvBNAct(in_channels, fine // 4, 3, 2), *stage(fine // 2, 1))
        self.fine = nn.Sequential(*stage(fine, 2))
        self.middle = nn.Sequential(*stage(middle, 2))
        self.coarse = nn.Sequential(*stage(coarse, 1), SPPF(coarse, coarse))

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.fine(self.stem(images))
        middle = self.middle(fine)
        return [fine, middle, self.coarse(middle)]


class Neck(nn.Module):
    """Mixes the three maps from coarse to fine, then from fine to coarse."""

    def __init__(self, pfem: bool) -> None:
        super().__init__()
        fine, middle, coarse = WIDTHS
        self.lateral = C2f(coarse + middle, middle)
        self.fine = C2f(middle + fine, fine, pfem=pfem)
        self.halve_fine = ConvBNAct(fine, fine, 3, 2)
        self.middle = C2f(fine + middle, middle, pfem=pfem)
        self.halve_middle = ConvBNAct(middle, middle, 3, 2)
        self.coarse = C2f(middle + coarse, coarse, pfem=pfem)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> list[Tensor]:
        lateral = self.lateral(upsample_onto(coarse, middle))
        fine = self.fine(upsample_onto(lateral, fine))
        middle = self.middle(torch.cat([self.halve_fine(fine), lateral], dim=1))
        coarse = self.coarse(torch.cat([self.halve_middle(middle), coarse], dim=1))
        return [fine, middle, coarse]


class DetectionModel(nn.Module):
    """Takes (B, in_channels, H, W) images in 0..1.

    With (T, 6) targets of image index, class, x1, y1, x2, y2 in pixels, where class -1 is padding,
    it returns the weighted losses "box", "cls" and "dfl". Without, it returns
    (B, 4 + classes, anchors): cx, cy, w, h in pixels, then the scores.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        variant = VARIANTS[architecture.name]
        self.backbone = Backbone(architecture.in_channels)
        self.neck = Neck(variant.pfem)
        self.attention = (
            ESHA(WIDTHS[-1], residual=architecture.esha_residual) if variant.esha else nn.Identity()
        )
        self.head = Head(WIDTHS, STRIDES, architecture.num_classes)
        self.gamma = variant.gamma

    def place(self, device: torch.device) -> Self:
        """Move to a device, with the weights channels-last as the maps are."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | dict[str, Tensor]:
        check_map(self.architecture.name, images, self.architecture.in_channels)
        images = images.to(images.dtype, memory_format=torch.channels_last)
        fine, middle, coarse = self.neck(*self.backbone(images))
        predictions = self.head([fine, middle, self.attention(coarse)])
        if targets is None:
            return predictions.decode()
        box_logits, class_logits, levels = predictions
        losses = ops.detection_loss(box_logits, class_logits, levels, targets, self.gamma)
        return dict(zip(LOSS_NAMES, losses.unbind(), strict=True))


def create_model(
    name: str, num_classes: int = 20, in_channels: int = 3, *, esha_residual: bool = True
) -> DetectionModel:
    """A freshly initialised detector. `esha_residual=False` is ESHA as the paper draws it."""
    if name not in VARIANTS:
        raise ValueError(f"There is no model {name!r}. The models are {', '.join(MODEL_NAMES)}.")
    if num_classes < 1 or in_channels < 1:
        raise ValueError(
            f"A model needs at least one class and one band, not {num_classes} and {in_channels}."
        )
    return DetectionModel(Architecture(name, num_classes, in_channels, esha_residual))
