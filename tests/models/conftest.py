import pytest

from tests.ops.helpers import force_norm_kernels


@pytest.fixture(autouse=True)
def _fused_norms(monkeypatch):
    """These tests' maps are so small that PyTorch's own norm would take them."""
    force_norm_kernels(monkeypatch)
