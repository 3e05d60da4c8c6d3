"""What the trainer, the evaluator and the predictor ask of every detector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rsfast.models.architecture import Architecture
from rsfast.ops.checks import check_map

SIZE_STEP, LARGEST_SIZE = 32, 8192

Sizes = Sequence[Sequence[int]]  # the height and width of each level


class DetectionModel(nn.Module, ABC):
    """Takes (B, in_channels, H, W) images in 0..1.

    With (T, 6) targets of image index, class, x1, y1, x2, y2 in pixels, where class -1 is padding,
    it returns the weighted losses by name. Without, it returns (B, 4 + classes, anchors): cx, cy,
    w, h in pixels, then the scores.
    """

    LOSS_NAMES: ClassVar[tuple[str, ...]]
    IMGSZ: ClassVar[int]  # the size that its paper uses
    TRAINING_SIZES: ClassVar[range]
    LEAST_SIDE: ClassVar[int]  # of a padded image
    NMS_IOU: ClassVar[float]
    HAS_BACKGROUND: ClassVar[bool]  # an output before those of the classes
    TUNING_PACE: ClassVar[float] = 1.0  # scales the learning rates where a run starts from weights

    # Takes the maps of `features`. Its result has `decode()` and `log_odds()`. Its `boxes` and
    # `classes` have a branch for each map, whose outputs its `anchored` puts together.
    head: nn.Module

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    @abstractmethod
    def features(self, images: Tensor) -> list[Tensor]:
        """A map for each level of the head, finest first."""

    @abstractmethod
    def losses(self, predictions: Any, targets: Tensor) -> Tensor:
        """In the order of LOSS_NAMES."""

    @abstractmethod
    def learning_rates(self) -> list[tuple[list[nn.Parameter], float]]:
        """Every parameter, with the peak learning rate that suits it."""

    def prime(self) -> None:
        """Change the fresh parameters that a short run does better to start otherwise."""

    def last_layers(self, kinds: Sequence[str] = ("boxes", "classes")) -> dict[str, nn.Module]:
        """The convolutions that give the head's logits, by name."""
        found = {}
        for kind in kinds:
            for level, branch in self.head.get_submodule(kind).named_children():
                layers = branch.named_modules(prefix=f"head.{kind}.{level}")
                *_, (name, last) = (pair for pair in layers if isinstance(pair[1], nn.Conv2d))
                found[name] = last
        return found

    def class_outputs(self) -> dict[str, Tensor]:
        """Views of the parameters of the last class layers, with the classes first."""
        width, found = self.architecture.num_classes + self.HAS_BACKGROUND, {}
        for path, last in self.last_layers(["classes"]).items():
            for key, parameter in last.named_parameters(path):
                found[key] = parameter.unflatten(0, (-1, width)).transpose(0, 1)
        return found

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | dict[str, Tensor]:
        predictions = self.predictions(images)
        if targets is None:
            return predictions.decode()
        return dict(zip(self.LOSS_NAMES, self.losses(predictions, targets).unbind(), strict=True))

    def predictions(self, images: Tensor) -> Any:
        check_map(self.architecture.name, images, self.architecture.in_channels)
        return self.head(self.features(images.to(images.dtype, memory_format=torch.channels_last)))

    def training_size(self, imgsz: int | None) -> int:
        sizes = self.TRAINING_SIZES
        if imgsz is not None and imgsz not in sizes:
            steps = f"a multiple of {sizes.step} " if sizes.step > 1 else ""
            raise ValueError(
                f"For {self.architecture.name}, imgsz must be {steps}from {sizes[0]} to "
                f"{sizes[-1]}, not {imgsz}."
            )
        return imgsz or self.IMGSZ

    def padded(self, side: int) -> int:
        """What an image's side is padded to. The coarse steps let more images share a batch."""
        side = max(side, self.LEAST_SIDE)
        return side + (self.LEAST_SIDE - side) % SIZE_STEP

    def place(self, device: torch.device) -> Self:
        """Move to a device, with the weights channels-last as the maps are."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def per_anchor(head: Any, maps: Sequence[Tensor]) -> list[Tensor]:
    """The box and the class logits, each (B, anchors, width): level by level and row by row."""
    tables = []
    for branches, width in zip((head.boxes, head.classes), head.widths, strict=True):
        outputs = [branch(x).permute(0, 2, 3, 1) for branch, x in zip(branches, maps, strict=True)]
        tables.append(torch.cat([y.unflatten(3, (-1, width)).flatten(1, 3) for y in outputs], 1))
    return tables
