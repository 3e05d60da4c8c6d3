"""The YOLO family: a host, with ESHA before its coarsest head and PFEM in its neck on request."""

import torch
from torch import Tensor, nn

from rsfast import ops
from rsfast.models.architecture import Architecture
from rsfast.models.detector import LARGEST_SIZE, SIZE_STEP, DetectionModel
from rsfast.models.yolo.head import Head
from rsfast.models.yolo.hosts import HOSTS
from rsfast.nn import ESHA, BoxLoss
from rsfast.ops.detection_loss.predictions import Predictions

STRIDES = (4, 8, 16, 32)  # a model has the last two, three or four
LEARNING_RATE = 1e-2
BIN_SLOPE = 0.5


class YoloModel(DetectionModel):
    LOSS_NAMES = ("box", "cls", "dfl")
    IMGSZ, LEAST_SIDE = 640, STRIDES[-1]
    NMS_IOU, HAS_BACKGROUND = 0.7, False
    TUNING_PACE = 0.2
    TRAINING_SIZES = range(2 * STRIDES[-1], LARGEST_SIZE + 1, SIZE_STEP)

    def __init__(self, architecture: Architecture, pretrained: bool = False) -> None:
        super().__init__(architecture)
        variant, bands = architecture.variant, architecture.in_channels
        host = HOSTS[variant.host]
        backbone = host.pretrained if pretrained else host.backbone
        if backbone is None:
            raise ValueError(
                f"{architecture.name} has no ImageNet weights. ssd, fessd and mobilenetv3 have."
            )
        self.backbone = backbone(bands)
        self.neck = host.neck(self.backbone.widths, "pfem" in variant.modules)
        widths = self.neck.widths
        self.attention: nn.Module = nn.Identity()
        if "esha" in variant.modules:
            self.attention = ESHA(widths[-1], residual=architecture.esha_residual)
        self.head = Head(widths, STRIDES[-len(widths) :], architecture.num_classes)
        assert architecture.box_loss is not None
        self.box_loss = BoxLoss(architecture.box_loss, architecture.gamma, architecture.focus)

    def features(self, images: Tensor) -> list[Tensor]:
        *finer, coarse = self.neck(self.backbone(images))
        return [*finer, self.attention(coarse)]

    def losses(self, predictions: Predictions, targets: Tensor) -> Tensor:
        box = self.box_loss
        return ops.detection_loss(
            *predictions,
            targets,
            box.gamma,
            box.focus,
            box_loss=box.kind,
            running_mean=box.running_mean,
            momentum=box.momentum,
        )

    @torch.no_grad()
    def prime(self) -> None:
        """Boxes start 3 strides wide, and not 15.

        Wide ones overlap a small object so little that the assigner's 1e-9 swamps its targets.
        """
        for layer in self.last_layers(["boxes"]).values():
            bins = layer.get_parameter("bias").view(4, -1)
            bins -= BIN_SLOPE * torch.arange(bins.shape[1])

    def learning_rates(self) -> list[tuple[list[nn.Parameter], float]]:
        return [(list(self.parameters()), LEARNING_RATE)]
