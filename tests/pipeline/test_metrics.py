import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from rsfast.data import Sample
from rsfast.evaluation import Metrics, plots, score
from rsfast.inference import Detections

NAMES = ("ship", "storage tank", "absent")


def scene(rng, count):
    corners = rng.uniform(0, 2000, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(12, 150, (count, 2))])
    return Sample(Path("unused"), boxes, rng.integers(2, size=count))


def detections(boxes, labels, names=NAMES, scores=None):
    scores = np.linspace(0.9, 0.1, len(boxes)) if scores is None else scores
    return Detections(*map(torch.tensor, (boxes, scores, labels)), names)


def noisy(rng, counts):
    """Scenes with crowds and boxes of all sizes, and detections with misses, doubles and ties."""
    samples, found = [], []
    for count in counts:
        truth, crowds = scene(rng, count), scene(rng, count // 4)
        crowds.boxes[:, 2:] += 300
        ignored = np.column_stack([crowds.boxes, crowds.labels])
        samples.append(Sample(truth.image, truth.boxes, truth.labels, ignored))
        rows, strays = rng.permutation(2 * count)[: count + 2] // 2, scene(rng, 4 + count // 2)
        boxes = np.vstack([truth.boxes[rows] + rng.normal(0, 2, (len(rows), 4)), strays.boxes])
        labels = np.hstack([truth.labels[rows], strays.labels])
        labels[rng.random(len(labels)) < 0.1] = rng.integers(3)
        scores = (rng.random(len(boxes)) + (np.arange(len(boxes)) < len(rows)) / 2) / 1.5
        found.append(detections(boxes, labels, scores=scores.round(2) + 0.0005))
    return samples, found


def pycocotools_on(samples, found, cap):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{n}") for n in ("coco", "cocoeval"))

    def entry(image, box, label, **rest):
        w, h = box[2] - box[0], box[3] - box[1]
        return {
            "image_id": image,
            "category_id": int(label),
            "bbox": [*box[:2], w, h],
            "area": w * h,
        } | rest

    truth, claims = [], []
    for image, (s, d) in enumerate(zip(samples, found, strict=True)):
        truth += [entry(image, *pair, iscrowd=0) for pair in zip(s.boxes, s.labels, strict=True)]
        truth += [entry(image, row, row[4], iscrowd=1) for row in s.ignored]
        claims += [entry(image, box, NAMES.index(name), score=v) for box, v, name in d.rows()]
    labelled = coco.COCO()
    labelled.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(len(samples))],
        "categories": [{"id": i} for i in range(3)],
        "annotations": [a | {"id": i} for i, a in enumerate(truth, start=1)],
    }
    labelled.createIndex()
    oracle = cocoeval.COCOeval(labelled, labelled.loadRes(claims), "bbox")
    oracle.params.maxDets = [cap]
    oracle.evaluate()
    oracle.accumulate()
    return oracle


@pytest.mark.parametrize(("seed", "cap"), [(0, 100), (1, 7), (2, None)])
def test_equals_pycocotools(seed, cap):
    samples, found = noisy(np.random.default_rng(seed), (12, 0, 200, 5, 40))
    metrics = score(found, samples, NAMES, cap)
    oracle = pycocotools_on(samples, found, metrics.max_detections)
    table = oracle.eval["precision"][:, :, :2, :, 0]
    assert 0.01 < metrics.map50_95 < metrics.map50 < 0.95
    assert (metrics.map50_95, metrics.map50, metrics.map75) == pytest.approx(
        [part[..., 0].mean() for part in (table, table[0], table[5])], abs=1e-9
    )
    sizes = [size.map50_95 for size in metrics.sizes.values()]
    assert sizes == pytest.approx(table.mean((0, 1, 2))[1:], abs=1e-9)
    assert list(metrics.classes) == ["ship", "storage tank"]
    assert f"up to {metrics.max_detections} " in metrics.protocol

    def rates(label, conf):
        """From pycocotools' own matches at IoU 0.5."""
        own = [
            e for e in oracle.evalImgs if e and (e["category_id"], e["aRng"]) == (label, [0, 1e10])
        ]
        counted = np.hstack(
            [(np.array(e["dtScores"]) >= conf) & (e["dtIgnore"][0] == 0) for e in own]
        )
        right = (np.hstack([e["dtMatches"][0] for e in own]) > 0)[counted].sum()
        boxes = sum((e["gtIgnore"] == 0).sum() for e in own)
        return right / max(1, counted.sum()), right / boxes, 2 * right / (counted.sum() + boxes)

    for label, own in enumerate(metrics.classes.values()):
        assert own.ap50_95 == pytest.approx(table[:, :, label, 0].mean(), abs=1e-9)
        assert (own.precision, own.recall, own.f1) == pytest.approx(rates(label, metrics.conf))
    best = max((rates(0, conf)[2] + rates(1, conf)[2]) / 2 for conf in np.arange(1, 100) / 100)
    assert metrics.f1 == pytest.approx(best)


def test_confusions_and_their_plots(tmp_path):
    names = ("$\\frac$", "_船", "c")
    boxes = np.array([[0, 0, 9, 9]]) + 20.0 * np.arange(6)[:, None]
    sample = Sample(Path("unused"), boxes[:4], np.array([0, 0, 1, 1]), np.array([[*boxes[5], 0]]))
    found = detections(boxes[[1, 4, 5, 0, 2]], np.array([1, 2, 0, 0, 1]), names)
    metrics = score([found], [sample], names)
    a, b, c = names
    expected = {(a, a): 1, (a, b): 1, (b, b): 1, (b, None): 1, (None, c): 1}
    assert {(x.labelled, x.found): x.count for x in metrics.confusions} == expected
    assert Metrics.from_dict(json.loads(json.dumps(asdict(metrics)))) == metrics
    for plot in (plots.plot_confusions, plots.plot_precision_and_recall):
        plot(metrics, tmp_path / "plot.png")
        assert Image.open(tmp_path / "plot.png").convert("L").entropy() > 0.1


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
