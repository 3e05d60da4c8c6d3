"""A detector prepared for inference: its layers folded, traced, and planned for each input size."""

from rsfast.inference.folding.model import FoldedModel, for_inference

__all__ = ["FoldedModel", "for_inference"]
