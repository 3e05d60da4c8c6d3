"""Average precision by COCO's protocol, with precision, recall and confusions."""

from rsfast.evaluation.metrics import Metrics, score
from rsfast.evaluation.validation import Validation, evaluate

__all__ = ["Metrics", "Validation", "evaluate", "score"]
