"""The references are the kernels' oracle, so they are checked against independent ones here."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rsfast.diagnostics.accuracy import randomise
from rsfast.nn import EMA, ESHA, MHSA, PFEM
from rsfast.ops import focal_ciou_loss
from tests.ops.helpers import random_boxes


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def convolve(x, weight):
    """(C, H, W) by (O, C, 3, 3), with zero padding."""
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2)
    )
    return np.einsum("chwij,ocij->ohw", windows, weight)


def test_ema_matches_numpy():
    module, x = randomise(EMA(6, factor=2)).double(), torch.randn(2, 6, 4, 5).double()
    p = {name: t.numpy() for name, t in module.state_dict().items()}
    mix, bias = p["conv1x1.weight"][:, :, 0, 0], p["conv1x1.bias"][:, None]
    for g, found in zip(x.numpy().reshape(4, 3, 4, 5), module(x).reshape(4, 3, 4, 5), strict=True):
        u = (
            g
            * sigmoid(mix @ g.mean(2) + bias)[:, :, None]
            * sigmoid(mix @ g.mean(1) + bias)[:, None]
        )
        a = (u - u.mean((1, 2), keepdims=True)) / np.sqrt(u.var((1, 2), keepdims=True) + 1e-5)
        a = a * p["gn.weight"][:, None, None] + p["gn.bias"][:, None, None]
        b = convolve(g, p["conv3x3.weight"]) + p["conv3x3.bias"][:, None, None]
        z = np.tensordot(softmax(a.mean((1, 2))), b, 1) + np.tensordot(
            softmax(b.mean((1, 2))), a, 1
        )
        np.testing.assert_allclose(found.detach(), g * sigmoid(z), atol=1e-12)


def test_mhsa_matches_torchs_multihead_attention():
    module, x = randomise(MHSA(12, 3)).double(), torch.randn(2, 12, 4, 5).double()
    oracle = torch.nn.MultiheadAttention(12, 3, batch_first=True)
    oracle.in_proj_weight, oracle.in_proj_bias = module.qkv.weight, module.qkv.bias
    oracle.out_proj = module.proj
    tokens = x.flatten(2).transpose(1, 2)
    expected = oracle(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)
    torch.testing.assert_close(module(x), expected)


def test_pfem_matches_the_formula_with_adaptive_pools_and_ties():
    m = randomise(PFEM(5)).double()
    x = torch.randint(3, (2, 5, 4, 6)).double().requires_grad_()
    n = m.bn_gate(x)
    s = m.gate(F.adaptive_avg_pool2d(n, 1) + F.adaptive_max_pool2d(n, 1)).sigmoid()
    expected, found = F.silu(m.bn1x1(m.conv1x1(x)) + m.bn3x3(m.conv3x3(x)) + s * x), m(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), x) for y in (found, expected))
    )


@pytest.mark.parametrize(("gamma", "focus"), [(0.0, "hard"), (0.5, "hard"), (2.0, "easy")])
def test_focal_ciou_matches_torchvision(gamma, focus):
    oracle = pytest.importorskip("torchvision.ops")
    boxes = [random_boxes(200).double().requires_grad_() for _ in range(2)]
    iou = oracle.box_iou(*boxes).diagonal().detach()
    expected = (1 - iou if focus == "hard" else iou) ** gamma * oracle.complete_box_iou_loss(*boxes)
    found = focal_ciou_loss(*boxes, gamma, focus)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), boxes) for y in (found, expected)))


def test_parameter_counts():
    assert sum(p.numel() for p in ESHA(256).parameters()) == 263_840
    assert sum(p.numel() for p in PFEM(32).parameters()) == 11 * 32**2 + 7 * 32


def test_esha_is_mhsa_of_ema_and_its_residual_form_starts_as_the_identity():
    x, module = torch.randn(2, 64, 4, 5), ESHA(64)
    assert torch.equal(module(x), module.mhsa(module.ema(x)))
    assert torch.equal(ESHA(64, residual=True)(x), x)
