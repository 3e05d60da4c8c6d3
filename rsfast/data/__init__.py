"""Labelled images: reading them, augmenting them, and generating some."""

from rsfast.data.dataset import Dataset, Sample
from rsfast.data.nwpu import read_nwpu as open_dataset

__all__ = ["Dataset", "Sample", "open_dataset"]
