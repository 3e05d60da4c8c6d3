"""Fused kernels and detectors for aerial and satellite images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rsfast.evaluation import evaluate
    from rsfast.inference import explain, export, for_inference, load
    from rsfast.integrations import accelerate, restore
    from rsfast.models import create_model
    from rsfast.ops import use_backend
    from rsfast.training import ablate, train

__all__ = [
    "ablate",
    "accelerate",
    "create_model",
    "evaluate",
    "explain",
    "export",
    "for_inference",
    "load",
    "restore",
    "train",
    "use_backend",
]

_HOMES = {
    "ablate": "training",
    "accelerate": "integrations",
    "create_model": "models",
    "evaluate": "evaluation",
    "explain": "inference",
    "export": "inference",
    "for_inference": "inference",
    "load": "inference",
    "restore": "integrations",
    "train": "training",
    "use_backend": "ops",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"rsfast.{_HOMES[name]}"), name)
    if name in ("nn", "ops", "inference"):
        return import_module(f"rsfast.{name}")
    raise AttributeError(f"module 'rsfast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "nn", "ops", "inference"]
