"""Detectors assembled from rsfast.nn, and their weights files."""

from rsfast.models.architecture import MODEL_NAMES, Architecture
from rsfast.models.creation import create_model
from rsfast.models.detector import DetectionModel

__all__ = ["MODEL_NAMES", "Architecture", "DetectionModel", "create_model"]
