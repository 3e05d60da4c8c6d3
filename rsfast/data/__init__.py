"""Labelled images: reading, checking, converting, augmenting and generating them."""

from rsfast.data.dataset import Dataset, Sample
from rsfast.data.formats import open_dataset, scan_dataset

__all__ = ["Dataset", "Sample", "open_dataset", "scan_dataset"]
