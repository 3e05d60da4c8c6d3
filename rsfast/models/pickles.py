"""Reads a file from torch.save without importing or calling anything that it names."""

from typing import Any

import torch

from rsfast.files import StrPath


class Inert:
    """Stands in for whatever a file names. It keeps an object's attributes, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def is_torch_file(path: StrPath) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"  # a zip archive, whole or not


def read_inertly(path: StrPath) -> Any:
    """Each object becomes an Inert whose class has the name that the file gives."""
    stand_ins: list[Any] = [
        # dill, which some releases of Ultralytics saved with, gets at types through a function.
        ((lambda _: Inert) if name == "dill._dill._load_type" else _inert_class(name), name)
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
    ]
    # Given a path, torch would go by its suffix.
    with torch.serialization.safe_globals([*stand_ins, Inert]), open(path, "rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _inert_class(name: str) -> type:
    return type(name.rpartition(".")[2], (Inert,), {})
