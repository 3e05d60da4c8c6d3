"""Training a detector."""

from rsfast.training.ablation import ablate
from rsfast.training.history import Epoch
from rsfast.training.run import TrainingResult, train

__all__ = ["Epoch", "TrainingResult", "ablate", "train"]
