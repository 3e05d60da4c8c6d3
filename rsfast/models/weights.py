"""Weights files: a model's tensors, with all that is needed to use them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rsfast.bands import EIGHT_BITS, RGB, Bands, Scaling, numbered
from rsfast.files import StrPath
from rsfast.framing import SCALES, Framing
from rsfast.models import DetectionModel, create_model
from rsfast.models.detector import LARGEST_SIZE
from rsfast.models.hollow import hollow
from rsfast.models.pickles import is_torch_file
from rsfast.models.stored import reading_stored, write_stored
from rsfast.models.ultralytics_checkpoints import read_checkpoint
from rsfast.names import positions_of

# Format 3 lacks the framing, which then is the usual one. Format 2 also lacks the checksum, and the
# bands and scaling, which then are 8-bit RGB. Format 1 also lacks the architecture's backbone and
# loss, which then are the name's.
KEY, FORMAT_VERSION = "rsfast", 4
BUNDLED = Path(__file__).with_name("bundled") / "rs-featfusenet-nwpu.safetensors"


@dataclass(frozen=True)
class Weights:
    model: DetectionModel
    names: tuple[str, ...]  # of the classes
    imgsz: int  # the long side that images are resized to, and a tile's side
    bands: Bands = ()  # by default red, green and blue, or else numbered
    scaling: Scaling = ()  # of images with more than 8 bits a band
    scale: float = 1.0  # this and the next are Framing's
    fits_up_to: float | None = None

    def __post_init__(self) -> None:
        count = self.model.architecture.in_channels
        usual = RGB if count == len(RGB) else numbered(range(1, count + 1))
        object.__setattr__(self, "bands", self.bands or usual)
        object.__setattr__(self, "scaling", self.scaling or (EIGHT_BITS,) * count)
        if self.fits_up_to is None:
            object.__setattr__(self, "fits_up_to", Framing.usual(self.imgsz).fits_up_to)

    @property
    def framing(self) -> Framing:
        return Framing(self.imgsz, self.scale, self.fits_up_to or 0)

    def description(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "architecture": asdict(self.model.architecture),
            **{field.name: getattr(self, field.name) for field in fields(self)[1:]},
        }


def save_weights(weights: Weights, path: StrPath) -> None:
    write_stored(path, KEY, weights.description(), weights.model.state_dict())


def load_weights(path: StrPath) -> Weights:
    """Read a weights file or an Ultralytics checkpoint onto the CPU. Nothing in it is run."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no weights file {path}.")
    if is_torch_file(path):
        return Weights(*read_checkpoint(path))
    with reading_stored(path, KEY, FORMAT_VERSION, "weights file") as (description, tensors):
        return described(description, tensors)


def described(description: dict[str, Any], tensors: Mapping[str, Tensor]) -> Weights:
    with hollow():  # so that a wrong description allocates nothing
        model = create_model(**description["architecture"])
    model.load_state_dict(tensors, assign=True)
    bands, count = tuple(description.get("bands", ())), model.architecture.in_channels
    scaling = tuple((float(low), float(high)) for low, high in description.get("scaling", ()))
    names, imgsz = tuple(description["names"]), description["imgsz"]
    framing = {key: description[key] for key in ("scale", "fits_up_to") if key in description}
    weights = Weights(model.float(), names, imgsz, bands, scaling, **framing)
    if not (SCALES[0] <= weights.scale <= SCALES[1] and weights.framing.fits_up_to >= 0):
        raise ValueError("its scale is out of range")
    if len(names) != model.architecture.num_classes or imgsz not in range(1, LARGEST_SIZE + 1):
        raise ValueError("its class names or image size do not fit the model")
    if not all(isinstance(text, str) for text in names + bands):
        raise ValueError("its classes and bands need names")
    spans = [high - low for low, high in weights.scaling]
    if not len(weights.bands) == len(spans) == count or not all(
        0 < span < math.inf for span in spans
    ):
        raise ValueError("its bands or their scaling do not fit the model")
    return weights


@torch.no_grad()
def copy_fitting_tensors(
    source: Weights, target: DetectionModel, names: Sequence[str]
) -> list[str]:
    """Load each tensor whose name and shape match. Returns the target's other tensors' names.

    A class that both know keeps its outputs, wherever it now stands, and the others start anew.
    """
    positions = enumerate(positions_of(names, source.names))
    pairs = [(new, old) for new, old in positions if old is not None]
    theirs, ours = source.model.class_outputs(), target.class_outputs()
    by_name = {
        name: rows
        for name, rows in ours.items()
        if pairs and name in theirs and theirs[name].shape[1:] == rows.shape[1:]
    }
    background = [(-1, -1)] if target.HAS_BACKGROUND else []
    for name, rows in by_name.items():
        for new, old in background + pairs:
            rows[new + len(background)] = theirs[name][old + len(background)]
    shapes = {name: t.shape for name, t in target.state_dict().items() if name not in by_name}
    fitting = {n: t for n, t in source.model.state_dict().items() if shapes.get(n) == t.shape}
    return [n for n in target.load_state_dict(fitting, strict=False).missing_keys if n in shapes]
