"""The model that a run starts from."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from rsfast.files import StrPath
from rsfast.models import Architecture, DetectionModel, create_model
from rsfast.models.architecture import variant_of
from rsfast.models.pickles import is_torch_file
from rsfast.models.weights import copy_fitting_tensors, load_weights

DEFAULT_MODEL = "rs-featfusenet"


def initial_model(
    name: str | None,
    classes: int,
    weights: StrPath | None,
    pretrained: bool,
    options: dict[str, Any],
    tell: Callable[[str], None],
) -> DetectionModel:
    """`options` are create_model's. One that is None follows the weights, or else the name."""
    options = {key: value for key, value in options.items() if value is not None}
    if weights is None:
        return create_model(name or DEFAULT_MODEL, classes, pretrained=pretrained, **options)
    if pretrained:
        raise ValueError("Start from either weights or a pretrained backbone, not from both.")
    source = load_weights(weights).model
    name = name or (DEFAULT_MODEL if is_torch_file(weights) else source.architecture.name)
    inherited = _inherited(source.architecture, name, options)
    model = create_model(name, classes, **inherited | options)
    if fresh := copy_fitting_tensors(source, model):
        layers = dict.fromkeys(tensor.rpartition(".")[0] for tensor in fresh)
        tell(f"{weights} has nothing that fits these layers: {', '.join(layers)}.")
    return model


def _inherited(start: Architecture, name: str, options: dict[str, Any]) -> dict[str, Any]:
    keys = ["esha_residual"]
    if variant_of(name).host == start.variant.host:
        keys.append("backbone")
    # Another model or another box loss brings its own gamma.
    if name == start.name and options.get("box_loss", start.box_loss) == start.box_loss:
        keys += ["box_loss", "gamma", "focus"]
    return {key: value for key, value in asdict(start).items() if key in keys}
