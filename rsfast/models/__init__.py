"""Detectors assembled from rsfast.nn, and their weights files."""

from rsfast.models.detector import MODEL_NAMES, Architecture, DetectionModel, create_model

__all__ = ["MODEL_NAMES", "Architecture", "DetectionModel", "create_model"]
