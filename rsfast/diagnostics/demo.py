"""Trains RS-FeatFuseNet on generated scenes until it detects them, and draws what it finds."""

from pathlib import Path

import torch
from PIL import Image

from rsfast.data import open_dataset
from rsfast.data.synthetic import write_scenes
from rsfast.inference import draw, load
from rsfast.training import TrainingResult, train

SCENES, SIZE, MOST_EPOCHS = 400, 192, 24
GOAL = 0.85  # mAP50-95 on the held-out scenes
COLUMNS, ROWS, ZOOM = 4, 2, 2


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


def draw_held_out_scenes(result: TrainingResult, device: torch.device) -> Path:
    detector, side = load(result.best, device), SIZE * ZOOM
    sheet = Image.new("RGB", (COLUMNS * (side + 4) - 4, ROWS * (side + 4) - 4), "white")
    for index, sample in enumerate(
        open_dataset(result.folder / "scenes").split("val")[: COLUMNS * ROWS]
    ):
        found = detector.predict(sample.image)
        found.boxes.mul_(ZOOM)
        with Image.open(sample.image) as scene:
            picture = draw(scene.resize((side, side)), found)
        sheet.paste(picture, (index % COLUMNS * (side + 4), index // COLUMNS * (side + 4)))
    sheet.save(path := result.folder / "detections.png")
    return path
