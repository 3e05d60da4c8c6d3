"""From images to boxes."""

from rsfast.inference.detector import Detections, Detector, load
from rsfast.inference.drawing import draw

__all__ = ["Detections", "Detector", "draw", "load"]
