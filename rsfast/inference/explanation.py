"""Grad-CAM (Selvaraju et al., 2017): where a layer's maps speak for what a detector found."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast.data.images import ImageSource
from rsfast.data.rasters import Raster
from rsfast.data.resizing import fitted_size, padded_batch, read_resized
from rsfast.inference.detections import Detections, Options
from rsfast.inference.detector import Detector, Prepared
from rsfast.inference.folding.model import candidates_in
from rsfast.models import DetectionModel
from rsfast.names import plain_name
from rsfast.ops.backend import current_backend, use_backend
from rsfast.ops.decoding import candidates_of

MOST_PIXELS = 180_000_000
HEAD = "head"  # its results are no maps, so it stands for the maps that it reads


@dataclass(frozen=True)
class Explanation:
    heat: Tensor  # (H, W) in 0..1, a value for each of the source's pixels
    found: Detections  # what it explains


def explain(
    detector: Detector,
    source: ImageSource | Raster,
    layer: str = HEAD,
    *,
    name: str | None = None,
    conf: float = 0.25,
) -> Explanation:
    """The heat map of a layer, for the summed log-odds of what scores above `conf`.

    `layer` is a name from `named_modules()`. With a class's `name`, only that class counts. Where
    nothing scores above `conf`, the best box is explained. A scene is resized whole.
    """
    model, options = detector.model, Options(conf)
    with (
        nullcontext(source)
        if isinstance(source, Raster)
        else detector.open(source, options) as raster
    ):
        if math.prod(raster.size) > MOST_PIXELS:
            raise ValueError(f"{raster.source.name} is too large for a heat map. Cut out a part.")
        image = Prepared(
            read_resized(raster, fitted_size(raster.size, detector.imgsz)), raster.size
        )
    labels = _labels(detector, name)

    def select(output: Tensor, conf: float) -> tuple[Detections, Tensor]:
        return detector.select(candidates_in(candidates_of(output), conf), [image], options)[0]

    # A hook sends its layer to the reference, which "fused" would refuse.
    backend = "reference" if current_backend() == "reference" else "auto"
    with torch.inference_mode(False), torch.enable_grad(), use_backend(backend):
        pixels = (
            padded_batch([image.pixels], detector.padded_size(image))
            .to(detector.device)
            .requires_grad_()
        )
        with _watching(model, layer) as maps:
            predictions = model.predictions(pixels)
        output = predictions.decode().detach().cpu()
        found, anchors = select(output, conf)
        chosen = torch.isin(found.labels, labels)
        if not chosen.any():
            others = ~torch.isin(torch.arange(len(detector.names)), labels)
            output[0, 4:][others] = -1
            found, anchors = select(output, 0.0)
            chosen = torch.arange(len(found)) == 0
        found = Detections(
            found.boxes[chosen], found.scores[chosen], found.labels[chosen], found.names
        )
        evidence = predictions.log_odds()[0, anchors[chosen], found.labels].sum()
        gradients = torch.autograd.grad(evidence, maps, materialize_grads=True)

    heat = torch.zeros(pixels.shape[2:])
    for x, gradient in zip(maps, gradients, strict=True):
        # The sum where Grad-CAM has the mean, which puts maps of different sizes on one scale.
        weights = gradient.float().sum((2, 3), keepdim=True)
        heat += _resized((weights * x.detach()).sum((0, 1)).relu().cpu(), heat.shape)
    heat = _resized(heat[: image.pixels.shape[1], : image.pixels.shape[2]], image.source_size[::-1])
    return Explanation(heat.div_(heat.max().clamp(min=1e-30)), found)


def _labels(detector: Detector, name: str | None) -> Tensor:
    names = detector.names
    labels = [
        i for i, own in enumerate(names) if name is None or plain_name(own) == plain_name(name)
    ]
    if not labels:
        raise ValueError(f"The model has no class {name!r}. It has {', '.join(names)}.")
    return torch.tensor(labels)


def _resized(heat: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(heat[None, None], size, mode="bilinear")[0, 0]


@contextmanager
def _watching(model: DetectionModel, name: str) -> Iterator[list[Tensor]]:
    """Fills a list with the layer's results, each (groups, channels, height, width)."""
    layers = dict(model.named_modules())
    if not name or name not in layers:
        near = "".join(f" Is it {other}?" for other in get_close_matches(name, layers, 1))
        raise ValueError(
            f"{model.architecture.name} has no layer {name!r}.{near} `rsfast info` lists them."
        )
    maps: list[Tensor] = []
    watched = [layers[name]]
    while isinstance(watched[0], nn.ModuleList):  # which is never called itself
        watched = [member for group in watched for member in group.children()]

    def keep(x: Any) -> Any:
        """Gives a copy, which later layers may overwrite."""
        if isinstance(x, list):
            return [keep(item) for item in x]
        # MHSA's tokens and EMA's groups of strips are no maps.
        if x.dim() == 4 and (len(x) == 1 or x.shape[3] > 1):
            maps.append(x)
        return x.clone()

    if name == HEAD:
        hooks = [model.head.register_forward_pre_hook(lambda _, inputs: (keep(inputs[0]),))]
    else:
        hooks = [each.register_forward_hook(lambda _, __, y: keep(y)) for each in watched]
    try:
        yield maps
    finally:
        for hook in hooks:
            hook.remove()
    if not maps:
        raise ValueError(f"The layer {name!r} gives no map of the image. Take the block around it.")
