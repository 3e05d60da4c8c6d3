"""Every model overfits a few real images. `make overfit` runs them all."""

import numpy as np
import pytest
import torch
from PIL import Image

import rsfast
from rsfast.data import Sample, open_dataset
from rsfast.data.rasters import Raster
from rsfast.data.resizing import padded_batch
from rsfast.evaluation import Validation
from rsfast.inference import Detector
from rsfast.models import MODEL_NAMES
from rsfast.models.weights import Weights
from rsfast.ops.box_loss.options import BOX_LOSSES
from rsfast.ops.devices import resolve_device
from rsfast.training.trainer import Trainer

YOLO_SIDE, STEPS, STEPS_A_CHECK = 192, 300, 10
# Of the source, so that objects span four to six cells of YOLO's finest map. On a batch that never
# changes, some smaller ones stay unlearned.
WINDOW, WINDOW_AT_STRIDE_16 = 256, 160
QUICK = ["rs-featfusenet"]
CASES = [
    *(pytest.param(n, {}, id=n, marks=[] if n in QUICK else pytest.mark.slow) for n in MODEL_NAMES),
    pytest.param("fessd", {"backbone": "resnet18"}, id="fessd on resnet18"),
    pytest.param("ssd", {"backbone": "resnet18"}, id="ssd on resnet18", marks=pytest.mark.slow),
    *(
        pytest.param("yolov8n", {"box_loss": kind}, id=kind, marks=pytest.mark.slow)
        for kind in BOX_LOSSES
    ),
]


def windows(dataset, names, window, side, folder):
    """For each class, a square around the first box of its densest image, and the boxes in it."""
    for name in names:
        label = dataset.names.index(name)
        sample = max(dataset.samples, key=lambda s: (s.labels == label).sum())
        image = Image.open(sample.image)
        corner = (sample.boxes[0].reshape(2, 2).mean(0) - window / 2).round()
        corner = corner.clip(0, np.subtract(image.size, window))
        image.resize((side, side), box=(*corner, *corner + window)).save(folder / f"{name}.png")
        boxes = (sample.boxes - np.tile(corner, 2)) * side / window
        centres = boxes.reshape(-1, 2, 2).mean(1)
        inside = ((centres > 0) & (centres < side)).all(1)
        yield Sample(folder / f"{name}.png", boxes[inside].clip(0, side), sample.labels[inside])


@pytest.mark.parametrize(("name", "options"), CASES)
def test_overfits(nwpu, tmp_path, name, options):
    dataset, device = open_dataset(nwpu), resolve_device()
    model = rsfast.create_model(name, len(dataset.names), **options).place(device)
    side = max(YOLO_SIDE, model.LEAST_SIDE)
    classes = ("airplane", "tennis court", "storage tank", "baseball diamond")
    window = WINDOW_AT_STRIDE_16 if name.startswith("yolov3") else WINDOW
    samples = list(
        windows(dataset, classes[: 4 if side == YOLO_SIDE else 2], window, side, tmp_path)
    )
    trainer = Trainer(model, STEPS, torch.float32)
    detector = Detector(Weights(trainer.average, dataset.names, side))
    images = padded_batch(
        [detector.prepare(Raster(s.image)).pixels for s in samples], (side, side)
    ).to(device)
    rows = [
        [i, *row] for i, s in enumerate(samples) for row in np.column_stack([s.labels, s.boxes])
    ]
    targets = torch.tensor(rows, dtype=torch.float32, device=device)
    assert len(targets) >= 2 * len(samples)

    validate, map50 = Validation(detector, samples, dataset.names), 0.0
    with rsfast.use_backend("fused"):
        while map50 <= 0.9 and trainer.taken < STEPS:
            list(trainer.fit([(images, targets)] * STEPS_A_CHECK))
            map50 = validate().map50
    print(f"mAP50 {map50:.3f} on {len(targets)} boxes after {trainer.taken} steps")
    assert map50 > 0.9
