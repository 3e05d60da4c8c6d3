"""Training a detector."""

from rsfast.training.run import Epoch, TrainingResult, train

__all__ = ["Epoch", "TrainingResult", "train"]
