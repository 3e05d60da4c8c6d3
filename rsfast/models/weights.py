"""Weights files: safetensors, with a JSON description under the metadata key "rsfast"."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from rsfast.files import StrPath, write_atomically
from rsfast.models import DetectionModel, create_model
from rsfast.models.pickles import is_torch_file
from rsfast.models.ultralytics_checkpoints import read_checkpoint

FORMAT_VERSION = 2  # format 1 lacks the architecture's backbone and loss, which then are the name's


@dataclass(frozen=True)
class Weights:
    """A model, and all that is needed to use it."""

    model: DetectionModel
    names: tuple[str, ...]  # of the classes
    imgsz: int  # the long side that images are resized to


def save_weights(weights: Weights, path: StrPath) -> None:
    description = {
        "format": FORMAT_VERSION,
        "architecture": asdict(weights.model.architecture),
        "names": weights.names,
        "imgsz": weights.imgsz,
    }
    tensors = {name: t.cpu().contiguous() for name, t in weights.model.state_dict().items()}
    write_atomically(
        Path(path), safetensors.torch.save(tensors, {"rsfast": json.dumps(description)})
    )


def load_weights(path: StrPath) -> Weights:
    """Read a weights file or an Ultralytics checkpoint onto the CPU. Nothing in it is run."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no weights file {path}.")
    if is_torch_file(path):
        return Weights(*read_checkpoint(path))
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            description = json.loads((file.metadata() or {})["rsfast"])
            # Copies, since the file is mapped and may be overwritten while the model lives.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if (version := description["format"]) <= FORMAT_VERSION:
            with torch.device("meta"):  # so that a wrong description allocates nothing
                model = create_model(**description["architecture"])
            model.load_state_dict(tensors, assign=True)
            weights = Weights(model.float(), tuple(description["names"]), description["imgsz"])
            if len(weights.names) != model.architecture.num_classes or weights.imgsz < 1:
                raise ValueError("its class names or image size do not fit the model")
            return weights
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"no {error} entry" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ValueError(
            f"{path} is damaged, or not an rsfast weights file: {cause:.200}"
        ) from None
    raise ValueError(
        f"{path} has format {version}, which is newer than {FORMAT_VERSION}. Upgrade rsfast."
    )


def copy_fitting_tensors(source: nn.Module, target: nn.Module) -> list[str]:
    """Load each tensor whose name and shape match. Returns the target's other tensors' names."""
    shapes = {name: t.shape for name, t in target.state_dict().items()}
    fitting = {name: t for name, t in source.state_dict().items() if shapes.get(name) == t.shape}
    return target.load_state_dict(fitting, strict=False).missing_keys
