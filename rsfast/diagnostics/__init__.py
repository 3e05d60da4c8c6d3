"""Accuracy and speed on this machine, shared by the command line, the tests and benchmarks/."""
