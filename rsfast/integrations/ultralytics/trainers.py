"""Ultralytics' trainers, made to fuse the model that they build."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.models.yolo import detect
from ultralytics.utils import LOGGER

from rsfast.integrations import accelerate
from rsfast.integrations.overrides import is_overridden
from rsfast.integrations.ultralytics.loss import BoxLoss
from rsfast.integrations.ultralytics.model_files import knowing_our_layers
from rsfast.ops.tuning import keeping_freed_memory


class _Accelerating(BaseTrainer):
    """It goes before a task's trainer among the bases."""

    box_loss_options: ClassVar[dict[str, Any]] = {}

    def get_model(self, *arguments: Any, **options: Any) -> Any:
        with knowing_our_layers():
            return super().get_model(*arguments, **options)

    def setup_model(self) -> Any:
        """Each process runs this, after a resume too, and before the averaged copy is made."""
        checkpoint = super().setup_model()
        for module in self.model.modules():
            if hasattr(module, "yaml"):  # which checkpoints keep, so a resumed run has them
                module.yaml = module.yaml | self.box_loss_options
        report = accelerate(self.model)
        report.notes.clear()
        LOGGER.info(f"rsfast: {report}")
        # Ultralytics does this on a GPU only.
        if self.device.type == "cpu" and getattr(self.args, "channels_last", None) is not False:
            self.model.to(memory_format=torch.channels_last)
        return checkpoint

    def train(self) -> Any:
        self.add_callback("on_train_batch_end", _check_box_loss)
        with keeping_freed_memory() if self.device.type == "cpu" else nullcontext():
            return super().train()


def _check_box_loss(trainer: Any) -> None:
    """A release or a subclass that bypasses the hooks above must not train with another loss."""
    model = getattr(trainer.model, "module", trainer.model)
    model = getattr(model, "student_model", model)
    box_loss = BoxLoss.of(getattr(model, "yaml", {}) | getattr(trainer, "box_loss_options", {}))
    if not is_overridden(getattr(model, "criterion", None)):
        box_loss.insist("this trainer does not use the loss that rsfast gave its model")


def accelerating(trainer: type, box_loss_options: dict[str, Any]) -> type:
    """A subclass. Ultralytics pickles it for the processes that it starts on several GPUs."""
    if trainer is detect.DetectionTrainer and not box_loss_options:
        return DetectionTrainer
    bases = (trainer,) if issubclass(trainer, _Accelerating) else (_Accelerating, trainer)
    return type(f"Fused{trainer.__name__}", bases, {"box_loss_options": box_loss_options})


class DetectionTrainer(_Accelerating, detect.DetectionTrainer):
    """For code that makes a trainer itself."""
