"""Mean average precision, by COCO's protocol."""

from rsfast.evaluation.metrics import Metrics, score
from rsfast.evaluation.validation import Validation, evaluate

__all__ = ["Metrics", "Validation", "evaluate", "score"]
