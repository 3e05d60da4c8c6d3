"""Lets Ultralytics read model files that name rsfast's layers.

Its parser has no registry. So it is given the file with stand-ins that it knows, and works out
their widths; the real layers then take their places.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import nn
from ultralytics.engine import model as engine
from ultralytics.nn import tasks
from ultralytics.utils import LOGGER

from rsfast.integrations.ultralytics.layers import LAYERS, PFEMBottleneck, build_layer

IMPROVED_C2F = "C2fPFEM"
SHIPPED = Path(__file__).with_name("rs-featfusenet.yaml")


@contextmanager
def knowing_our_layers() -> Iterator[None]:
    """Only meanwhile: Ultralytics' own trainer would build the layers, but ignore `box_loss`."""
    read = partial(_read, tasks.yaml_model_load)
    with (
        patch.object(engine, "yaml_model_load", read),
        patch.object(tasks, "yaml_model_load", read),
        patch.object(tasks, "parse_model", partial(_parse, tasks.parse_model)),
        patch.object(tasks.BaseModel, "load", partialmethod(_load, tasks.BaseModel.load)),
    ):
        yield


def _read(their_read: Callable[..., Any], path: str | Path) -> dict[str, Any]:
    """rs-featfusenet-s.yaml is rs-featfusenet.yaml at scale s. The user's own copy comes first."""
    path = Path(path)
    if not (named := re.fullmatch(rf"{SHIPPED.stem}(?:-([nsmlx]))?\.yaml", path.name)):
        return their_read(path)
    places = [path, path.with_name(SHIPPED.name), *[SHIPPED] * (path.parent == Path())]
    file = next((place for place in places if place.is_file()), path)
    return their_read(file) | {"scale": named[1] or "n", "yaml_file": str(path)}


def _parse(
    their_parse: Callable[..., Any], file: dict[str, Any], ch: int, verbose: bool = True
) -> tuple[nn.Sequential, list[int]]:
    rows = file["backbone"] + file["head"]
    # A class of the same name that the user has added to Ultralytics is theirs to build.
    ours = {name for name in (*LAYERS, IMPROVED_C2F) if not hasattr(tasks, name)}
    places = [i for i, row in enumerate(rows) if row[2] in ours]
    if not places:
        return their_parse(file, ch, verbose)

    known = list(rows)
    for i in places:
        source, repeats, name, arguments = rows[i]
        if not isinstance(source, int):
            raise ValueError(f"Layer {i}, {name}, takes one input, not {source}.")
        known[i] = [
            source,
            repeats,
            *(("C2f", arguments) if name == IMPROVED_C2F else ("nn.Identity", [])),
        ]
    # A batch norm is the one layer that is told its input's width and nothing else.
    gauges = [[i, 1, "nn.BatchNorm2d", []] for i in places]
    layers, kept = their_parse({**file, "backbone": known, "head": gauges}, ch, False)
    for i, gauge in zip(places, layers[len(rows) :], strict=True):
        kept.remove(i)
        try:
            layer = _real_layer(layers[i], rows[i], gauge.num_features, file)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Layer {i}, {rows[i][2]}: {error}") from None
        size = sum(parameter.numel() for parameter in layer.parameters())
        vars(layer).update(i=i, f=rows[i][0], type=rows[i][2], np=size)
        layers[i] = layer
    layers = layers[: len(rows)]
    for layer in layers if verbose else []:
        LOGGER.info(f"{layer.i:>3}  from {layer.f!s:<14}{layer.np:>12,} parameters  {layer.type}")
    return layers, kept


def _real_layer(stand_in: Any, row: list[Any], channels: int, file: dict[str, Any]) -> nn.Module:
    name, arguments = row[2:]
    if name == IMPROVED_C2F:
        stand_in.m = nn.ModuleList(map(PFEMBottleneck, stand_in.m))
        return stand_in
    options = {}
    for argument in arguments:
        if isinstance(argument, dict):
            options.update(argument)
        elif not isinstance(argument, int) or channels not in (argument, _scaled(argument, file)):
            raise ValueError(
                f"Its input has {channels} channels, which {argument!r} does not give. Leave the "
                "channels out, and name any option, as in [{factor: 8}]."
            )
    if isinstance(stand_in, nn.Sequential):  # the row is repeated
        return nn.Sequential(*(build_layer(name, channels, options) for _ in stand_in))
    return build_layer(name, channels, options)


def _scaled(channels: int, file: dict[str, Any]) -> int:
    width, most = file.get("width_multiple", 1.0), math.inf
    if scales := file.get("scales"):
        _depth, width, most = scales[file.get("scale") or next(iter(scales))]
    return math.ceil(min(channels, most) * width / 8) * 8


def _load(
    model: Any, their_load: Callable[..., Any], weights: Any, *rest: Any, **options: Any
) -> Any:
    """Ultralytics matches layers by number, so each added one would cut off all that follow."""
    source = weights.get("ema") or weights["model"] if isinstance(weights, dict) else weights
    layers = list(source.model) if isinstance(getattr(source, "model", None), nn.Sequential) else []
    added = [i for i, layer in enumerate(model.model) if getattr(layer, "type", "") in LAYERS]
    if added and len(layers) + len(added) == len(model.model):
        for i in added:
            layers.insert(i, nn.Identity())
        weights = copy.copy(source)
        weights._modules = {**source._modules, "model": nn.Sequential(*layers)}
    return their_load(model, weights, *rest, **options)
