"""From images to boxes."""

from rsfast.inference.detections import Detections
from rsfast.inference.detector import Detector, load
from rsfast.inference.drawing import draw, draw_heat
from rsfast.inference.explanation import Explanation, explain
from rsfast.inference.folding import for_inference
from rsfast.inference.onnx_export import export
from rsfast.inference.streaming import Outcome, predict_files

__all__ = [
    "Detections",
    "Detector",
    "Explanation",
    "Outcome",
    "draw",
    "draw_heat",
    "explain",
    "export",
    "for_inference",
    "load",
    "predict_files",
]
