"""Trains RS-FeatFuseNet on generated scenes until it detects them."""

from pathlib import Path

import torch

from rsfast.data.synthetic import write_scenes
from rsfast.training import TrainingResult, train

SCENES, SIZE, MOST_EPOCHS = 400, 192, 24
GOAL = 0.85  # mAP50-95 on the held-out scenes


def train_on_scenes(folder: Path, device: torch.device) -> TrainingResult:
    write_scenes(folder / "scenes", SCENES, SIZE)
    return train(
        folder / "scenes",
        "rs-featfusenet",
        MOST_EPOCHS,
        imgsz=SIZE,
        batch=8,
        device=device,
        out=folder,
        until=lambda epoch: epoch.map50_95 >= GOAL,
    )
