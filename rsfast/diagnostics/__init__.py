"""Accuracy and speed on this machine. `rsfast check`, `rsfast bench` and benchmarks/ share these."""
