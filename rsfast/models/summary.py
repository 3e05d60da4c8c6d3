"""Parameter counts and GFLOPs."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rsfast.models.detector import DetectionModel, create_model
from rsfast.ops import use_backend


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    output: tuple[int, ...]  # channels, height, width
    parameters: int
    gflops: float


@dataclass(frozen=True)
class Summary:
    """For one image. A multiply-add counts as two operations."""

    parameters: int
    gflops: float  # convolutions and linear layers, as papers count
    attention_gflops: float  # attention's products, which papers leave out
    layers: list[Layer]


def count_parameters(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def summarise(model: DetectionModel, imgsz: int = 640) -> Summary:
    """Count on the reference and on a copy without data, so no back end or device matters."""
    if imgsz < 1:
        raise ValueError(f"imgsz must be at least 1, not {imgsz}.")
    with torch.device("meta"):
        copy = create_model(**asdict(model.architecture)).eval()
        images = torch.empty(1, model.architecture.in_channels, imgsz, imgsz)
    counter, layers = FlopCounterMode(display=False), list[Layer]()

    def counted() -> tuple[float, float]:
        by_operator = counter.get_flop_counts().get("Global", {})
        products = by_operator.get(torch.ops.aten.bmm, 0)
        return (sum(by_operator.values()) - products) / 1e9, products / 1e9

    def record(name: str, layer: nn.Module) -> None:
        def hook(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            own = counted()[0] - sum(earlier.gflops for earlier in layers)
            kind = type(layer).__name__
            layers.append(Layer(name, kind, tuple(output.shape[1:]), count_parameters(layer), own))

        layer.register_forward_hook(hook)

    depths = {"backbone": 2, "neck": 1, "attention": 0, "head": 2}
    for name, layer in copy.named_modules():
        if depths.get(name.split(".")[0]) == name.count(".") and count_parameters(layer):
            record(name, layer)
    with use_backend("reference"), torch.no_grad(), counter:
        copy(images)
    return Summary(count_parameters(copy), *counted(), layers)
