"""All that a run needs to go on after an epoch. It is one file, so it is replaced whole or not."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from rsfast.evaluation import Metrics
from rsfast.framing import FIT
from rsfast.models.stored import reading_stored, write_stored
from rsfast.models.weights import Weights, described
from rsfast.training.history import Epoch
from rsfast.training.settings import Settings
from rsfast.training.trainer import AVERAGE, part_of

# Format 2 has AdamW's state for Muon's matrices too. Format 1 also lacks the scale and the range,
# and its runs resized every image whole.
KEY, FORMAT_VERSION = "rsfast-run", 3


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    fingerprint: int  # of the data
    weights: dict[str, Any]  # the description that a weights file has
    history: list[Epoch]
    best: Metrics
    tensors: dict[str, Tensor]  # as Trainer.snapshot gives them

    def averaged(self) -> Weights:
        """A model with tensors of its own."""
        tensors = part_of(self.tensors, AVERAGE)
        return described(self.weights, {name: t.clone() for name, t in tensors.items()})

    def write(self, path: Path) -> None:
        description = {
            "format": FORMAT_VERSION,
            "settings": asdict(self.settings),
            "fingerprint": self.fingerprint,
            "weights": self.weights,
            "history": [vars(epoch) for epoch in self.history],
            "best": asdict(self.best),
        }
        write_stored(path, KEY, description, self.tensors)


def read_checkpoint(path: Path) -> Checkpoint:
    with reading_stored(path, KEY, FORMAT_VERSION, "run") as (stored, tensors):
        return Checkpoint(
            Settings(**{"scale": FIT} | stored["settings"]),
            stored["fingerprint"],
            stored["weights"],
            [Epoch(**row) for row in stored["history"]],
            Metrics.from_dict(stored["best"]),
            tensors,
        )
