"""The kernels inside other people's models. Only `integrations.ultralytics` imports Ultralytics."""

from rsfast.integrations.acceleration import accelerate, restore
from rsfast.integrations.report import Report

__all__ = ["Report", "accelerate", "restore"]
