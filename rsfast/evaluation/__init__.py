"""Mean average precision by COCO's protocol."""

from rsfast.evaluation.metrics import Metrics, evaluate, evaluate_samples

__all__ = ["Metrics", "evaluate", "evaluate_samples"]
