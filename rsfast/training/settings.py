"""What decides a run's result. Its folder has these as JSON, and resuming reads them back."""

import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rsfast.bands import bands_named, limits_named, text_of
from rsfast.data import Sample
from rsfast.framing import scale_named
from rsfast.ops.devices import dtype_named

PATHS = ("data", "weights")


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the model, the weights or the data, until the run has made it."""

    data: str
    format: str | None = None
    bands: str | None = None
    split: str | None = None
    val_split: str | None = None
    model: str | None = None
    weights: str | None = None
    backbone: str | None = None
    pretrained: bool = False
    box_loss: str | None = None
    gamma: float | None = None
    focus: str | None = None
    esha_residual: bool | None = None
    epochs: int = 100
    imgsz: int | None = None
    batch: int | None = None
    precision: str = "auto"
    seed: int = 0
    sync_bn: bool = False
    scale: float | str | None = None
    value_range: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None and not least <= value < 2**63:
                raise ValueError(f"{name} must be at least {least}, not {value}.")
        dtype_named(self.precision)


def given_settings(**options: Any) -> dict[str, Any]:
    """Those that the caller set, with absolute paths, and each in the one form that is stored."""
    bands, limits = bands_named(options["bands"]), limits_named(options["value_range"])
    options["bands"], options["scale"] = bands and text_of(bands), scale_named(options["scale"])
    options["value_range"] = limits and ",".join(map(str, limits))
    given = {key: value for key, value in options.items() if value is not None}
    return given | {key: os.path.abspath(given[key]) for key in PATHS if key in given}


def resumed(
    stored: Settings, given: dict[str, Any], folder: object, free: Sequence[str] = ()
) -> Settings:
    """Files may have moved. Any other setting that is given must be `free`, or the run's own."""
    for key, own in asdict(stored).items():
        moved = key in PATHS and own is not None
        if given.get(key, own) != own and not moved and key not in free:
            raise ValueError(
                f"The run in {folder} has {key} {own}, and cannot be resumed with {given[key]}. "
                "For other settings, start a new run from its weights."
            )
    return replace(stored, **given)


def fingerprint(names: Sequence[str], parts: Iterable[Sequence[Sample]]) -> int:
    """Of the classes, and of each part's image names and labels."""
    value = zlib.crc32(ascii(names).encode())
    for samples in parts:
        value = zlib.crc32(b"\n", value)
        for sample in samples:
            value = zlib.crc32(os.fsencode(sample.image.name), value)
            for table in (sample.boxes, sample.labels, sample.ignored):
                value = zlib.crc32(table.tobytes(), value)
    return value
