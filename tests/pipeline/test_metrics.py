import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch

from rsfast.data import Sample
from rsfast.evaluation.metrics import score
from rsfast.inference import Detections

NAMES = ("ship", "storage tank", "absent")


def scene(rng, count):
    corners = rng.uniform(0, 2000, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 90, (count, 2))])
    return Sample(Path("unused"), boxes, rng.integers(2, size=count))


def detections(boxes, labels, names=NAMES, scores=None):
    scores = np.linspace(0.9, 0.1, len(boxes)) if scores is None else scores
    return Detections(*map(torch.tensor, (boxes, scores, labels)), names)


def test_equals_pycocotools():
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{n}") for n in ("coco", "cocoeval"))
    rng = np.random.default_rng(0)
    samples, found, truth, claims = [scene(rng, n) for n in (12, 0, 30, 5)], [], [], []
    for image, sample in enumerate(samples):
        rows = rng.permutation(2 * len(sample.boxes))[: len(sample.boxes) + 2] // 2
        boxes = np.vstack(
            [sample.boxes[rows] + rng.normal(0, 2, (len(rows), 4)), scene(rng, 4).boxes]
        )
        labels = np.hstack([sample.labels[rows], rng.integers(3, size=4)])
        found.append(detections(boxes, labels, scores=np.sort(rng.random(len(boxes)))[::-1].copy()))
        for to, source in (
            (truth, zip(sample.boxes, sample.labels, [0] * 99, strict=False)),
            (claims, zip(boxes, labels, found[-1].scores.tolist(), strict=True)),
        ):
            for box, label, value in source:
                w, h = box[2:] - box[:2]
                to.append(
                    {
                        "id": len(to) + 1,
                        "image_id": image,
                        "category_id": label,
                        "score": value,
                        "bbox": [*box[:2], w, h],
                        "area": w * h,
                        "iscrowd": 0,
                    }
                )
    with contextlib.redirect_stdout(None):
        labelled = coco.COCO()
        labelled.dataset = {
            "info": {},
            "images": [{"id": i} for i in range(4)],
            "categories": [{"id": i} for i in range(3)],
            "annotations": truth,
        }
        labelled.createIndex()
        oracle = cocoeval.COCOeval(labelled, labelled.loadRes(claims), "bbox")
        oracle.evaluate()
        oracle.accumulate()
        oracle.summarize()
    metrics = score(found, samples, NAMES)
    assert 0.1 < metrics.map50_95 < metrics.map50 < 0.95
    assert (metrics.map50_95, metrics.map50) == pytest.approx(oracle.stats[:2], abs=1e-6)
    assert list(metrics.classes) == ["ship", "storage tank"]


def test_a_dense_scene_is_not_cut_and_classes_match_by_name():
    sample = scene(np.random.default_rng(0), 1000)
    found = detections(sample.boxes, 2 - sample.labels, ("car", "Storage_Tank", "SHIP"))
    metrics = score([found], [sample], NAMES)
    assert (metrics.map50_95, metrics.boxes) == (pytest.approx(1), 1000)


def test_no_detections_score_zero_and_no_labels_are_an_error():
    rng, nothing = np.random.default_rng(0), detections(np.zeros((0, 4)), np.zeros(0, int))
    assert score([nothing], [scene(rng, 3)], NAMES).map50 == 0
    with pytest.raises(ValueError, match="labelled box"):
        score([nothing], [scene(rng, 0)], NAMES)
