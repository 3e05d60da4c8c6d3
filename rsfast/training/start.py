"""The model that a run starts from."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from rsfast.models import Architecture, DetectionModel, create_model
from rsfast.models.architecture import variant_of
from rsfast.models.pickles import is_torch_file
from rsfast.models.weights import copy_fitting_tensors, load_weights
from rsfast.names import positions_of
from rsfast.training.settings import Settings

DEFAULT_MODEL = "rs-featfusenet"
OPTIONS = ("backbone", "box_loss", "gamma", "focus", "esha_residual")


def initial_model(
    settings: Settings, names: Sequence[str], bands: int, tell: Callable[[str], None]
) -> DetectionModel:
    """An option that is None follows the weights, or else the model's name."""
    name, weights = settings.model, settings.weights
    options = {key: value for key in OPTIONS if (value := getattr(settings, key)) is not None}
    options |= {"num_classes": len(names), "in_channels": bands}
    if weights is not None and settings.pretrained:
        raise ValueError("Start from either weights or a pretrained backbone, not from both.")
    source = None
    if weights is not None:
        source = load_weights(weights)
        start = source.model.architecture
        name = name or (DEFAULT_MODEL if is_torch_file(weights) else start.name)
        options = _inherited(start, name, options) | options
    model = create_model(name or DEFAULT_MODEL, pretrained=settings.pretrained, **options)
    model.prime()
    if source is None:
        return model
    if fresh := copy_fitting_tensors(source, model, names):
        layers = dict.fromkeys(tensor.rpartition(".")[0] for tensor in fresh)
        tell(f"{weights} has nothing that fits these layers: {', '.join(layers)}.")
    new = [names[i] for i, old in enumerate(positions_of(names, source.names)) if old is None]
    if 0 < len(new) < len(names):
        tell(
            f"{weights} lacks these classes, whose rows of head.classes are new: {', '.join(new)}."
        )
    return model


def _inherited(start: Architecture, name: str, options: dict[str, Any]) -> dict[str, Any]:
    keys = ["esha_residual"]
    if variant_of(name).host == start.variant.host:
        keys.append("backbone")
    # Another model or another box loss brings its own gamma.
    if name == start.name and options.get("box_loss", start.box_loss) == start.box_loss:
        keys += ["box_loss", "gamma", "focus"]
    return {key: value for key, value in asdict(start).items() if key in keys}
