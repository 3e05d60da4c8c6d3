"""Scores detections against labelled images. All figures are fractions from 0 to 1."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, Self

import numpy as np

from rsfast.data import Sample
from rsfast.data.dataset import count_by_size
from rsfast.evaluation.average_precision import precisions
from rsfast.evaluation.matching import IGNORED, UNMATCHED, Claims, match, match_across_classes
from rsfast.evaluation.parts import independent_parts
from rsfast.inference import Detections
from rsfast.names import positions_of

LEAST_CAP, DETECTIONS_A_BOX = 300, 3  # so that the default cap never cuts a dense scene
THRESHOLDS = np.arange(1, 1000) / 1000  # of the score, among which the best F1 is sought


@dataclass(frozen=True)
class ClassMetrics:
    boxes: int
    ap50: float
    ap50_95: float
    precision: float
    recall: float
    f1: float
    pr_curve: list[float] = field(repr=False)  # precision at IoU 0.5 and recalls 0, 0.01 ... 1


@dataclass(frozen=True)
class SizeMetrics:
    boxes: int
    map50: float | None  # None without a box
    map50_95: float | None


@dataclass(frozen=True)
class Confusion:
    labelled: str | None  # None for a detection of nothing
    found: str | None  # None for a box that was missed
    count: int


@dataclass(frozen=True)
class Metrics:
    """The means are over the classes that have a labelled box.

    Precision, recall, F1 and the confusions are at an IoU of 0.5, for scores of `conf` or more.
    """

    map50: float
    map50_95: float
    map75: float
    precision: float
    recall: float
    f1: float
    conf: float  # which gives the highest mean F1
    images: int
    boxes: int
    max_detections: int  # for each image and class
    protocol: str
    classes: dict[str, ClassMetrics]
    sizes: dict[str, SizeMetrics]
    confusions: list[Confusion] = field(repr=False)

    def without_curves(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if k != "pr_curve"})

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `asdict`."""
        parts: dict[str, Any] = {
            "classes": {name: ClassMetrics(**row) for name, row in stored["classes"].items()},
            "sizes": {name: SizeMetrics(**row) for name, row in stored["sizes"].items()},
            "confusions": [Confusion(**row) for row in stored["confusions"]],
        }
        return cls(**stored | parts)


def score(
    found: Sequence[Detections],
    samples: Sequence[Sample],
    names: Sequence[str],
    max_detections: int | None = None,
) -> Metrics:
    """Classes are matched by name. Detections of a class that the data lacks are left out."""
    require_boxes(samples)
    densest = max(len(sample.labels) + len(sample.ignored) for sample in samples)
    cap = max_detections or max(LEAST_CAP, DETECTIONS_A_BOX * densest)
    images, pairs = len(samples), zip(_claims(found, names, cap), samples, strict=True)
    claims, samples = zip(
        *(part for pair in pairs for part in independent_parts(*pair)), strict=True
    )
    counts = np.bincount(np.concatenate([s.labels for s in samples]), minlength=len(names))
    table = precisions(claims, samples, names, cap)
    owners = [match(*pair) for pair in zip(claims, samples, strict=True)]
    conf, rates = _at_best_f1(claims, owners, counts)
    classes = {}
    for i in np.flatnonzero(counts).tolist():
        own = table[:, :, i, 0]
        averages = float(own[0].mean()), float(own.mean())
        classes[names[i]] = ClassMetrics(int(counts[i]), *averages, *rates[i], own[0].tolist())

    sizes = {
        size: SizeMetrics(boxes, _mean(table[0, ..., index]), _mean(table[..., index]))
        for index, (size, boxes) in enumerate(count_by_size(samples).items(), start=1)
    }

    def mean(key: str) -> float:
        return fmean(getattr(row, key) for row in classes.values())

    protocol = (
        "COCO's protocol: precision at 101 recalls, IoU from 0.50 to 0.95, "
        f"up to {cap:,} detections for each image and class"
    )
    return Metrics(
        map50=mean("ap50"),
        map50_95=mean("ap50_95"),
        map75=_mean(table[5, ..., 0]) or 0.0,
        precision=mean("precision"),
        recall=mean("recall"),
        f1=mean("f1"),
        conf=conf,
        images=images,
        boxes=int(counts.sum()),
        max_detections=cap,
        protocol=protocol,
        classes=classes,
        sizes=sizes,
        confusions=_confusions(claims, owners, samples, names, conf),
    )


def require_boxes(samples: Sequence[Sample]) -> None:
    if not any(len(sample.labels) for sample in samples):
        raise ValueError(f"None of the {len(samples)} images to validate on has a labelled box.")


def _claims(found: Sequence[Detections], names: Sequence[str], cap: int) -> list[Claims]:
    lookups = {
        known: np.array([-1 if i is None else i for i in positions_of(known, names)])
        for known in {detections.names for detections in found}
    }
    claims = []
    for detections in found:
        scores, labels = detections.scores.double().numpy(), detections.labels.numpy()
        order = np.argsort(-scores, kind="stable")
        labels = lookups[detections.names][labels[order]]
        kept = labels >= 0
        for label in np.flatnonzero(np.bincount(labels[kept]) > cap):
            kept[np.flatnonzero(labels == label)[cap:]] = False
        boxes = detections.boxes.double().numpy()
        claims.append(Claims(boxes[order[kept]], scores[order[kept]], labels[kept]))
    return claims


def _at_best_f1(
    claims: Sequence[Claims], owners: Sequence[np.ndarray], counts: np.ndarray
) -> tuple[float, list[tuple[float, float, float]]]:
    """One threshold for all the classes, and each class's precision, recall and F1 there."""
    scores, labels = (np.concatenate([c[column] for c in claims]) for column in (1, 2))
    verdicts, shape = np.concatenate(owners), (len(counts), len(THRESHOLDS) + 1)
    cells = labels * shape[1] + np.searchsorted(THRESHOLDS, scores, side="right")

    def reaching(chosen: np.ndarray) -> np.ndarray:
        """(classes, thresholds)"""
        tally = np.bincount(cells[chosen], minlength=shape[0] * shape[1]).reshape(shape)
        return tally[:, ::-1].cumsum(1)[:, -2::-1]

    right, made, boxes = reaching(verdicts >= 0), reaching(verdicts != IGNORED), counts[:, None]
    f1 = 2 * right / (made + boxes).clip(1)
    total = f1.sum(0)
    equals = np.flatnonzero(total == total.max())
    best = equals[len(equals) // 2] if total.any() else 0
    rates = [right[:, best] / made[:, best].clip(1), right[:, best] / counts.clip(1), f1[:, best]]
    return float(THRESHOLDS[best]), np.column_stack(rates).tolist()


def _confusions(
    claims: Sequence[Claims],
    owners: Sequence[np.ndarray],
    samples: Sequence[Sample],
    names: Sequence[str],
    conf: float,
) -> list[Confusion]:
    pairs: Counter[tuple[int, int]] = Counter()
    for own, boxes, sample in zip(claims, owners, samples, strict=True):
        count = int((own.scores >= conf).sum())
        confident = Claims(*(column[:count] for column in own))
        boxes = match_across_classes(confident, sample, boxes[:count])
        counted = boxes != IGNORED
        labelled = np.append(sample.labels, UNMATCHED)[boxes[counted]]
        pairs.update(zip(labelled.tolist(), confident.labels[counted].tolist(), strict=True))
        missed = np.delete(sample.labels, boxes[boxes >= 0])
        pairs.update((label, UNMATCHED) for label in missed.tolist())
    named = [*names, None]
    return [Confusion(named[a], named[b], count) for (a, b), count in sorted(pairs.items())]


def _mean(table: np.ndarray) -> float | None:
    known = table[table >= 0]
    return float(known.mean()) if known.size else None
