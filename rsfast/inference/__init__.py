"""From images to boxes."""

from rsfast.inference.detector import Detections, Detector, load
from rsfast.inference.drawing import draw, draw_heat
from rsfast.inference.explanation import Explanation, explain

__all__ = ["Detections", "Detector", "Explanation", "draw", "draw_heat", "explain", "load"]
