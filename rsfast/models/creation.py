"""Builds a detector from its name."""

from rsfast.models.architecture import Architecture, variant_of
from rsfast.models.detector import DetectionModel
from rsfast.models.ssd import FOCAL_GAMMA, SsdModel
from rsfast.models.yolo import YoloModel
from rsfast.ops.box_loss.options import options_of


def create_model(
    name: str,
    num_classes: int = 20,
    in_channels: int = 3,
    *,
    backbone: str | None = None,
    pretrained: bool = False,
    box_loss: str | None = None,
    gamma: float | None = None,
    focus: str = "hard",
    esha_residual: bool = True,
) -> DetectionModel:
    """A freshly initialised detector.

    `backbone` is that of ssd and fessd: "vgg16", the default, or "resnet18". `pretrained` fetches
    ImageNet weights for it, or for the backbone of mobilenetv3. `box_loss`, `gamma` and `focus` are
    those of ops.box_loss; in ssd and fessd, `gamma` is the exponent of the focal class loss.
    `esha_residual=False` is ESHA as the paper draws it.
    """
    variant = variant_of(name)
    if num_classes < 1 or in_channels < 1:
        raise ValueError(
            f"A model needs at least one class and one band, not {num_classes} and {in_channels}."
        )
    kind: type[SsdModel | YoloModel]
    if variant.host == "ssd":
        if box_loss is not None or focus != "hard":
            raise ValueError(f"{name} has the smooth L1 loss, and takes no box loss or focus.")
        kind, backbone = SsdModel, backbone or "vgg16"
        gamma = FOCAL_GAMMA * variant.focal if gamma is None else gamma
    else:
        if backbone is not None:
            raise ValueError(f"Only ssd and fessd take a backbone. {name} has its own.")
        kind, box_loss = YoloModel, box_loss or ("focal-ciou" if variant.focal else "ciou")
    gamma = float(options_of(box_loss or "iou", gamma, focus).gamma)
    return kind(
        Architecture(
            name, num_classes, in_channels, esha_residual, backbone, box_loss, gamma, focus
        ),
        pretrained,
    )
