"""Safetensors files with a versioned description and a checksum. Reading one runs no code."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rsfast.files import StrPath, write_atomically


class NewerFormatError(ValueError):
    pass


def write_stored(
    path: StrPath, key: str, description: dict[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """`description` goes under `key` in the metadata, as JSON."""
    dense = {name: t.detach().cpu().contiguous() for name, t in tensors.items()}
    if spoiled := next((name for name, t in dense.items() if not _is_finite(t)), None):
        raise FloatingPointError(f"{spoiled} is not finite, so {path} is left as it was.")
    metadata = {key: json.dumps(description | {"crc32": _checksum(dense)})}
    write_atomically(Path(path), safetensors.torch.save(dense, metadata))


@contextmanager
def reading_stored(
    path: StrPath, key: str, newest: int, kind: str
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """The description and the tensors. An error within the block also means a damaged file."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            description = json.loads((file.metadata() or {})[key])
            if (version := description["format"]) > newest:
                raise NewerFormatError(
                    f"{path} has format {version}, which is newer than {newest}. Upgrade rsfast."
                )
            # Copies, since the file is mapped and may be overwritten while they live.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if "crc32" in description and description["crc32"] != _checksum(tensors):
            raise ValueError("its tensors have changed since it was written")
        yield description, tensors
    except NewerFormatError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"no {error} entry" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ValueError(f"{path} is damaged, or not an rsfast {kind}: {cause:.200}") from None


def _is_finite(t: Tensor) -> bool:
    return not t.is_floating_point() or bool(t.isfinite().all())


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].view(-1).view(torch.uint8).numpy().data, value)
    return value
