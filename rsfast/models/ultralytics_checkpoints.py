"""Turns an Ultralytics checkpoint of YOLOv8n or RS-FeatFuseNet into one of rsfast's models.

Its layers are compared with the model's, in kind, wiring and settings as well as shape: the same
tensors under another activation or shortcut would compute something else.
"""

from typing import Any

from torch import Tensor, nn

from rsfast.files import StrPath
from rsfast.models import DetectionModel, create_model
from rsfast.models.hollow import hollow
from rsfast.models.pickles import read_inertly
from rsfast.models.yolo import STRIDES
from rsfast.models.yolo.head import Head
from rsfast.models.yolo.hosts import NANO
from rsfast.nn import SPPF, Bottleneck, ConvBNAct

# YOLOv8's numbered layers before its head. A number stands for a concatenation with that layer.
UPSAMPLE = None
LAYERS: list[str | int | None] = [
    *(f"backbone.stem.{i}" for i in range(3)),
    *(f"backbone.{stage}.{i}" for stage in ("fine", "middle", "coarse") for i in range(2)),
    *("backbone.coarse.2", UPSAMPLE, 6, "neck.lateral", UPSAMPLE, 4, "neck.fine"),
    *("neck.halve_fine", 12, "neck.middle", "neck.halve_middle", 9, "neck.coarse"),
]
POOL, FINE, MIDDLE = map(LAYERS.index, ("backbone.coarse.2", "neck.fine", "neck.middle"))
# Where the two libraries' names differ.
THEIR_KINDS = {"ConvBNAct": "Conv", "Head": "Detect", "Branch": "Sequential"}
THEIR_LAYERS = {"boxes": "cv2", "classes": "cv3"}
SETTINGS = ("stride", "padding", "dilation", "groups", "eps", "heads", "residual")


class Mismatch(Exception):
    pass


def read_checkpoint(path: StrPath) -> tuple[DetectionModel, tuple[str, ...], int]:
    """The model, its classes' names and its image size. Nothing in the file is run."""
    try:
        checkpoint = read_inertly(path)
    except Exception:  # a damaged pickle can raise any
        raise ValueError(
            f"{path} is damaged, or holds more than a model and its settings."
        ) from None
    try:
        source = checkpoint.get("ema") or checkpoint["model"]  # the averaged weights are the better
        layers, names = _children(source._modules["model"]), source.names
        names = tuple(str(names[i]) for i in range(len(names)))
        imgsz = (checkpoint.get("train_args") or {}).get("imgsz", 640)
        imgsz = int(max(imgsz) if isinstance(imgsz, list | tuple) else imgsz)
        return _convert(layers, len(names)), names, imgsz
    except Mismatch as cause:
        raise ValueError(
            f"{path} is not an Ultralytics YOLOv8n detector: {cause}. To train it as it is, use "
            "rsfast.integrations.ultralytics."
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ValueError(
            f"{path} is damaged, or not a checkpoint that Ultralytics 8 saved."
        ) from None


def _children(container: Any) -> list[Any]:
    return list(container._modules.values())


def _kind(layer: Any) -> str:
    return type(layer).__name__


def _expect(place: str, what: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise Mismatch(f"{place} has the {what} {found}, not {expected}")


def _convert(layers: list[Any], classes: int) -> DetectionModel:
    esha = _kind(layers[-2]) == "ESHA"
    plan = [*LAYERS, *["attention"] * esha, "head"]
    if len(layers) != len(plan):
        raise Mismatch(f"it has {len(layers)} layers, not {len(plan)}")
    model = _empty_model(layers, classes, esha)
    tensors: dict[str, Tensor] = {}
    for number, (layer, own) in enumerate(zip(layers, plan, strict=True)):
        place, inputs = f"layer {number}", [FINE, MIDDLE, number - 1] if own == "head" else -1
        if isinstance(own, str):
            _collect(model.get_submodule(own), layer, own, place, tensors)
        elif own is UPSAMPLE:
            _expect(place, "class", _kind(layer), "Upsample")
            _expect(place, "upsampling", (layer.mode, layer.scale_factor), ("nearest", 2))
        else:
            _expect(place, "class", _kind(layer), "Concat")
            inputs = [-1, own]
        _expect(place, "input", layer.f, inputs)
    model.load_state_dict(tensors, assign=True)
    return model


def _empty_model(layers: list[Any], classes: int, esha: bool) -> DetectionModel:
    for number, kind in ((0, "Conv"), (POOL, "SPPF"), (FINE, "C2f"), (len(layers) - 1, "Detect")):
        _expect(f"layer {number}", "class", _kind(layers[number]), kind)
    pfem = "pfem" in _children(layers[FINE]._modules["m"])[0]._modules
    name = "rs-featfusenet" if pfem and esha else "yolov8n" + "-esha" * esha + "-pfem" * pfem
    bands = layers[0]._modules["conv"].in_channels
    # Fine-tuning there keeps the class branch as wide as it was, whatever the new classes.
    class_width = _children(_children(layers[-1]._modules["cv3"])[0])[-1].in_channels
    with hollow():
        model = create_model(name, classes, bands, esha_residual=not esha or layers[-2].residual)
        model.head = Head(NANO[1:], STRIDES[1:], classes, class_width)
    # Early 8.4 releases built the first block of YOLOv8's SPPF without its activation.
    if _kind(layers[POOL]._modules["cv1"]._modules["act"]) == "Identity":
        model.get_submodule("backbone.coarse.2.cv1").activation = "identity"  # type: ignore[assignment]
    return model


def _collect(
    own: nn.Module, theirs: Any, name: str, place: str, tensors: dict[str, Tensor]
) -> None:
    """Walks the model's layers and not the file's, which could be endless."""
    _compare(own, theirs, place)
    held = {**theirs._parameters, **theirs._buffers}
    for key, like in (*own.named_parameters(recurse=False), *own.named_buffers(recurse=False)):
        _expect(f"{place}.{key}", "shape", tuple(held[key].shape), tuple(like.shape))
        if held[key].nbytes > held[key].untyped_storage().nbytes():
            raise ValueError  # an expanded tensor, which could be of any size
        tensors[f"{name}.{key}"] = held[key].detach().to(like.dtype, copy=True).contiguous()
    for key, layer in own.named_children():
        if not isinstance(layer, nn.Identity):
            their_key = THEIR_LAYERS.get(key, key)
            inner = theirs._modules[their_key]
            _collect(layer, inner, f"{name}.{key}", f"{place}.{their_key}", tensors)


def _compare(own: nn.Module, theirs: Any, place: str) -> None:
    kind = THEIR_KINDS.get(_kind(own), _kind(own))
    if isinstance(own, Bottleneck) and not isinstance(own.pfem, nn.Identity):
        kind = "PFEMBottleneck"
    _expect(place, "class", _kind(theirs), kind)
    for setting in SETTINGS:
        if setting in vars(own):
            _expect(place, setting, getattr(theirs, setting), getattr(own, setting))
    if isinstance(own, nn.Conv2d):
        _expect(place, "bias", theirs._parameters.get("bias") is not None, own.bias is not None)
    elif isinstance(own, ConvBNAct):
        if "bn" not in theirs._modules:
            raise Mismatch("fuse() has folded its batch norms away")
        activation = "Identity" if own.activation == "identity" else "SiLU"
        _expect(place, "activation", _kind(theirs._modules["act"]), activation)
    elif isinstance(own, Bottleneck):
        _expect(place, "shortcut", theirs.add, own.shortcut)
    elif isinstance(own, SPPF):
        found = (theirs._modules["m"].kernel_size, getattr(theirs, "add", False))
        _expect(place, "pool size and shortcut", found, (5, False))
    elif isinstance(own, nn.ModuleList | nn.Sequential):
        _expect(place, "length", len(theirs._modules), len(own))
    elif isinstance(own, Head):
        _expect(place, "one-to-one branch", "one2one_cv2" in theirs._modules, False)
