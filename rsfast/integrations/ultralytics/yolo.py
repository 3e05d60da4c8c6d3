"""Ultralytics' YOLO class, with fused training and rsfast's layers."""

from typing import Any

import ultralytics

from rsfast.integrations import accelerate
from rsfast.integrations.ultralytics.model_files import knowing_our_layers


class YOLO(ultralytics.YOLO):
    """`train` also takes `box_loss`, `gamma` and `focus`, which override the model file's."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with knowing_our_layers():
            super().__init__(*arguments, **options)
        accelerate(self)

    def load(self, *arguments: Any, **options: Any) -> Any:
        with knowing_our_layers():
            return super().load(*arguments, **options)
