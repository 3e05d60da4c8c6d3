"""Scores detections with faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rsfast.data import Sample
from rsfast.data.dataset import plain_name
from rsfast.inference import Detections


@dataclass(frozen=True)
class ClassMetrics:
    boxes: int
    ap50: float
    ap50_95: float


@dataclass(frozen=True)
class Metrics:
    """Fractions from 0 to 1. The means are over the classes that have a labelled box."""

    map50: float
    map50_95: float
    images: int
    boxes: int
    max_detections: int  # for each image and class
    classes: dict[str, ClassMetrics]


def score(found: Sequence[Detections], samples: Sequence[Sample], names: Sequence[str]) -> Metrics:
    """Classes are matched by name. Detections of a class that the data lacks are left out."""
    from faster_coco_eval import COCO, COCOeval_faster  # slow to import, and needed only here

    require_boxes(samples)
    counts = np.bincount(np.concatenate([s.labels for s in samples]), minlength=len(names))
    cap = max(300, 3 * max(len(sample.labels) for sample in samples))  # never cuts a dense scene
    category = {plain_name(name): index for index, name in enumerate(names)}
    truth = [
        _annotation(image, label, box)
        for image, sample in enumerate(samples)
        for box, label in zip(sample.boxes.tolist(), sample.labels.tolist(), strict=True)
    ]
    claims = []
    for image, detections in enumerate(found):
        for label, name in enumerate(detections.names):
            if (index := category.get(plain_name(name))) is not None:
                best = (detections.labels == label).nonzero()[:cap, 0]
                pairs = zip(
                    detections.boxes[best].tolist(), detections.scores[best].tolist(), strict=True
                )
                claims += [_annotation(image, index, box, score=value) for box, value in pairs]

    both = (COCO(_coco(annotations, len(samples), names)) for annotations in (truth, claims))
    evaluator = COCOeval_faster(*both, "bbox", print_function=lambda *_, **__: None)
    evaluator.params.maxDets = [cap]
    evaluator.evaluate()
    evaluator.accumulate()
    # (IoU thresholds, recalls, classes, areas, caps) -> (IoU thresholds, classes)
    precision = evaluator.eval["precision"][..., 0, -1].mean(1)
    classes = {
        name: ClassMetrics(int(counts[i]), float(precision[0, i]), float(precision[:, i].mean()))
        for i, name in enumerate(names)
        if counts[i]
    }
    present = precision[:, counts > 0]
    return Metrics(
        float(present[0].mean()), float(present.mean()), len(samples), len(truth), cap, classes
    )


def require_boxes(samples: Sequence[Sample]) -> None:
    if not any(len(sample.labels) for sample in samples):
        raise ValueError(f"None of the {len(samples)} images to validate on has a labelled box.")


def require_common_class(known: Sequence[str], names: Sequence[str]) -> None:
    if not {*map(plain_name, names)} & {*map(plain_name, known)}:
        raise ValueError(
            f"The model's classes ({', '.join(known)}) include none of the data's "
            f"({', '.join(names)})."
        )


def _annotation(image: int, label: int, box: list[float], **extra: float) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    geometry = {"bbox": [box[0], box[1], width, height], "area": width * height}
    return {"image_id": image + 1, "category_id": label + 1, "iscrowd": 0, **geometry, **extra}


def _coco(annotations: list[dict[str, Any]], images: int, names: Sequence[str]) -> dict[str, Any]:
    return {
        "images": [{"id": i + 1} for i in range(images)],
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(names)],
        "annotations": [{"id": i + 1, **a} for i, a in enumerate(annotations)],
    }
