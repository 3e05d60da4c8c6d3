"""COCO's precision at 101 recalls, from faster-coco-eval."""

from collections.abc import Sequence

import numpy as np

from rsfast.data import Sample
from rsfast.data.conversion import coco_annotation, coco_annotations, coco_document
from rsfast.data.dataset import SIZES
from rsfast.evaluation.matching import Claims


def precisions(
    found: Sequence[Claims], samples: Sequence[Sample], names: Sequence[str], cap: int
) -> np.ndarray:
    """(10 IoU thresholds, 101 recalls, classes, all sizes then each). It is -1 without a box."""
    from faster_coco_eval import COCO, COCOeval_faster  # slow to import, and needed only here

    truth = [a for image, s in enumerate(samples, start=1) for a in coco_annotations(s, image)]
    claims = [
        coco_annotation(image, label, box) | {"score": score}
        for image, own in enumerate(found, start=1)
        for box, score, label in zip(*(column.tolist() for column in own), strict=True)
    ]
    both = (COCO(coco_document([{}] * len(samples), rows, names)) for rows in (truth, claims))
    evaluator = COCOeval_faster(*both, "bbox", print_function=lambda *_, **__: None)
    sides = [(0, SIZES["large"][1]), *SIZES.values()]
    evaluator.params.areaRng = [[low**2, high**2] for low, high in sides]
    evaluator.params.maxDets = [cap]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][..., -1]
