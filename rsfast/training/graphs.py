"""Replays forward, loss and backward from CUDA graphs: one launch in place of hundreds."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rsfast.ops.graphs import Capture
from rsfast.training.gradients import Gradients

FEWEST_ROWS, GROWTH = 1024, 4  # of the padded targets. Padding costs next to nothing.
TOLERANCE = 0.02  # cuDNN's sums have no fixed order


class Recording(NamedTuple):
    images: Tensor
    targets: Tensor
    replay: Callable[[], Tensor]

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        self.images.copy_(images)
        self.targets.fill_(-1)[: len(targets)].copy_(targets)
        return self.replay().clone()


class ReplayedGradients:
    """As `Gradients`, with a graph for each shape of batch. More boxes get a roomier graph.

    A graph that cannot be made, or whose first replay differs from an eager step, ends the use of
    graphs, with a warning.
    """

    def __init__(self, eager: Gradients, capture: Capture) -> None:
        self.eager, self.capture = eager, capture
        self.buffers = list(eager.model.buffers())
        self.recordings: dict[torch.Size, Recording] = {}
        self.failed = False

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        if self.failed:
            return self.eager(images, targets)
        recording = self.recordings.get(images.shape)
        if recording is not None and len(targets) <= len(recording.targets):
            return recording(images, targets)
        before = [buffer.clone() for buffer in self.buffers]
        try:
            return self._record(images, targets, before)
        except RuntimeError as error:  # running out of memory is one
            cause = str(error).partition("\n")[0]
        self.failed, recording = True, None
        self.recordings.clear()
        torch._foreach_copy_(self.buffers, before)
        losses = self.eager(images, targets)
        warnings.warn(f"Training goes on without CUDA graphs, and slower: {cause}", stacklevel=2)
        return losses

    def _record(self, images: Tensor, targets: Tensor, before: list[Tensor]) -> Tensor:
        # The eager step also compiles the kernels and has cuDNN choose its own.
        expected = self._outcome(self.eager(images, targets))
        rows = FEWEST_ROWS
        while rows < len(targets):
            rows *= GROWTH
        # Captured on other data, so that the check below shows any value that the graph froze.
        inputs = torch.zeros_like(images), targets.new_full((rows, 6), -1)
        recording = Recording(*inputs, self.capture(lambda: self.eager(*inputs)))

        torch._foreach_copy_(self.buffers, before)
        torch._foreach_zero_(self.eager.gradients)
        losses = recording(images, targets)
        for name, found in self._outcome(losses).items():
            if (found - expected[name]).norm() > TOLERANCE * expected[name].norm():
                raise RuntimeError(f"a replay gave other {name} than an eager step.")
        self.recordings[images.shape] = recording
        return losses

    def _outcome(self, losses: Tensor) -> dict[str, Tensor]:
        """Under loss scaling, both steps may overflow."""
        parts = {
            "losses": [losses],
            "gradients": self.eager.gradients,
            "running statistics": [b for b in self.buffers if b.is_floating_point()],
        }
        return {
            name: torch.cat([t.flatten() for t in tensors]).nan_to_num(0, 0, 0)
            for name, tensors in parts.items()
        }
