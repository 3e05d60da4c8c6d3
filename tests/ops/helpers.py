from importlib import import_module

import pytest
import torch
from torch import nn

from rsfast import ops
from rsfast.diagnostics.accuracy import errors, randomise
from rsfast.diagnostics.cases import FORMATS, laid_out
from rsfast.nn import (
    DFE,
    EMA,
    ESHA,
    FPAM,
    MHSA,
    PFEM,
    SAM,
    SFE,
    BoxLoss,
    C2f,
    ConvBNAct,
    FocalCIoULoss,
)
from rsfast.ops.convolution import choice

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)
every_layout = pytest.mark.parametrize("layout", FORMATS)

CHANNELS = 12
BLOCKS = {
    "EMA": lambda: EMA(CHANNELS, factor=2),
    "MHSA": lambda: MHSA(CHANNELS, 2),
    "PFEM": lambda: PFEM(CHANNELS),
    "ConvBNAct": lambda: ConvBNAct(CHANNELS, CHANNELS, 3),
}
MODULES = {
    **BLOCKS,
    "ESHA": lambda: ESHA(CHANNELS, 2, factor=2),
    "C2f": lambda: C2f(CHANNELS, CHANNELS, 2, shortcut=True),
    "SAM": lambda: SAM(CHANNELS),
    "SFE": lambda: SFE(CHANNELS),
    "DFE": lambda: DFE(CHANNELS, 2),
    "FPAM": lambda: FPAM(CHANNELS),
    "loss": FocalCIoULoss,
    "wise loss": lambda: BoxLoss("wiou-v3"),
}
every_block = pytest.mark.parametrize("name", BLOCKS)
every_module = pytest.mark.parametrize("name", MODULES)


class Attention(nn.Module):
    def __init__(self, heads, **options):
        super().__init__()
        self.heads, self.options = heads, options

    def forward(self, qkv):
        return ops.attention(qkv, self.heads, **self.options)


class Call(nn.Module):
    """call(inner, *inputs), as a module."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def force_convolution_kernels(monkeypatch):
    """At every size, and whatever this CPU has."""
    monkeypatch.setattr(
        choice, "worthwhile", lambda *_: ["winograd", "depthwise", "direct", "planar"]
    )
    monkeypatch.setattr(choice, "has_instructions_for", lambda _: True)


def force_norm_kernels(monkeypatch):
    monkeypatch.setattr(
        import_module("rsfast.ops.norm_act"), "is_too_small_for_norm", lambda *_: False
    )


def build(name, device, dtype=torch.float32):
    return randomise(MODULES[name]()).to(device, dtype)


def random_map(shape, device, dtype=torch.float32, layout="channels-last"):
    return laid_out(torch.randn(shape).to(device, dtype), layout)


def random_boxes(count, device="cpu", dtype=torch.float32):
    """About two in three pairs of these overlap."""
    corner = torch.rand(count, 2) * 20
    return torch.cat([corner, corner + 1 + torch.rand(count, 2) * 30], dim=1).to(device, dtype)


def inputs_for(name, device, shape=(2, CHANNELS, 5, 7)):
    if name.endswith("loss"):
        return [random_boxes(shape[2] * shape[3], device) for _ in range(2)]
    return [random_map(shape, device)]


def assert_accurate(module, *inputs):
    """The output, every gradient and every buffer, against the float64 reference."""
    found = errors(module, inputs)
    assert len(found) > len(inputs)
    assert [error for error in found if error.share_of_limit > 1] == []


def assert_same_results(found, expected, **tolerance):
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found, expected, **(tolerance or {"rtol": 1e-4, "atol": 1e-4}))
