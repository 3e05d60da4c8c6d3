"""Parameter counts and GFLOPs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rsfast.models import MODEL_NAMES, create_model
from rsfast.models.architecture import variant_of
from rsfast.models.ssd import SsdModel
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

    model: str
    classes: int
    imgsz: int
    parameters: int
    gflops: float  # convolutions and linear layers, as papers count
    attention_gflops: float  # attention's products, which papers leave out
    layers: list[Layer]


def count_parameters(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def blocks_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The layers with parameters that a model's backbone, neck and head are made of."""
    for name, layer in module.named_children():
        is_part = not path and name in ("backbone", "neck", "head")
        if is_part or type(layer) in (nn.Sequential, nn.ModuleList):
            yield from blocks_of(layer, f"{path}{name}.")
        elif count_parameters(layer):
            yield path + name, layer


def summarise_all(classes: int, imgsz: int | None, backbone: str | None) -> list[Summary]:
    """Every model that takes images of this size. `backbone` is for those that take one."""
    found = []
    for name in MODEL_NAMES:
        if variant_of(name).host != "ssd":
            found.append(summarise(name, classes, imgsz))
        elif imgsz is None or imgsz >= SsdModel.LEAST_SIDE:
            found.append(summarise(name, classes, imgsz, backbone))
    return found


def summarise(
    name: str, classes: int = 20, imgsz: int | None = None, backbone: str | None = None
) -> Summary:
    """Count on the reference and on a model without data, so no back end or device matters."""
    if imgsz is not None and imgsz < 1:
        raise ValueError(f"imgsz must be at least 1, not {imgsz}.")
    with torch.device("meta"):
        model = create_model(name, classes, backbone=backbone).eval()
        imgsz = imgsz or model.IMGSZ
        images = torch.empty(1, 3, imgsz, imgsz)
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

    for block in blocks_of(model):
        record(*block)
    with use_backend("reference"), torch.no_grad(), counter:
        model(images)
    return Summary(name, classes, imgsz, count_parameters(model), *counted(), layers)
