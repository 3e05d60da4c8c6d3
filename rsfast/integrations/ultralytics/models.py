"""What `accelerate` does to Ultralytics' models, beyond their blocks."""

import copy
from typing import Any

import torch
from torch import nn
from ultralytics.engine.model import Model
from ultralytics.nn.tasks import BaseModel
from ultralytics.utils import DEFAULT_CFG, LOGGER

from rsfast.integrations.overrides import override
from rsfast.integrations.report import PassedOver, Report
from rsfast.integrations.ultralytics.loss import BoxLoss, fuse_loss
from rsfast.integrations.ultralytics.trainers import accelerating

REBUILT = (
    "YOLO.train() builds a new model, which would not be fused. To train that way, pass the YOLO "
    "object itself to accelerate, or import YOLO from rsfast.integrations.ultralytics."
)


def accelerate_training(model: nn.Module, report: Report) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Model):
            override(module, train=_train)
        elif isinstance(module, BaseModel):
            entry = f"{name}.criterion".lstrip(".")
            try:
                report.fused[entry] = _fuse_criterion(module)
            except PassedOver as reason:
                report.passed_over[entry] = str(reason)
    if isinstance(model, BaseModel):
        report.notes.append(REBUILT)


def _train(self: Any, trainer: Any = None, **options: Any) -> Any:
    chosen = {key: options.pop(key) for key in BoxLoss.KEYS if key in options}
    settings = getattr(self.model, "yaml", {}) | chosen
    BoxLoss.of(settings)  # a mistake shows before the run starts
    tunes = chosen.keys() - {"box_loss"} and chosen.get("box_loss") != "ciou"
    if tunes and settings.get("box_loss") not in BoxLoss.TUNABLE:
        raise ValueError('gamma and focus need box_loss="focal-ciou" or "wiou-v2".')
    trainer = accelerating(trainer or self.task_map[self.task]["trainer"], chosen)
    return self.__class__.train(self, trainer=trainer, **options)


def _fuse_criterion(model: Any) -> str:
    """The one that it has, and any that it or a deep copy makes later."""
    override(model, init_criterion=_init_criterion)
    criterion = getattr(model, "criterion", None)
    if criterion is None:
        stand_in = copy.copy(model)
        stand_in.args = DEFAULT_CFG  # a model has its settings only once it trains
        try:
            criterion = stand_in.init_criterion()
        except Exception as error:  # anyone's code
            raise PassedOver(f"its loss cannot be built yet ({type(error).__name__})") from None
    box_loss = BoxLoss.of(getattr(model, "yaml", {}))
    fuse_loss(criterion, box_loss)
    return f"detection loss, with {box_loss}"


def _init_criterion(self: Any) -> Any:
    with torch.inference_mode(False):  # validation may be the first to ask
        criterion = self.__class__.init_criterion(self)
    box_loss = BoxLoss.of(getattr(self, "yaml", {}))
    try:
        fuse_loss(criterion, box_loss)
    except PassedOver as reason:
        box_loss.insist(str(reason))
        if self.training:
            LOGGER.info(f"rsfast: the loss stays Ultralytics' own, since {reason}.")
    return criterion
