"""SAM, SFE, DFE and FPAM: on the kernels, and against their definitions in plain PyTorch."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import rsfast
from rsfast.diagnostics.accuracy import randomise, results
from rsfast.diagnostics.cases import sam_case
from rsfast.diagnostics.speed import Contender, Setting
from rsfast.nn import DFE, FPAM, SAM, SFE
from tests.ops.helpers import Call, assert_accurate, assert_same_results, every_layout, random_map


def block(m, x, relu=True):
    y = m.bn(m.conv(x))
    return y.relu() if relu else y


def plain_sam(m, x):
    q, k = m.query_key(x).flatten(2).chunk(2, dim=1)
    beta = torch.einsum("bci,bcj->bij", q, k).softmax(2)
    v = m.value5x5(m.value3x3(m.value(x))).flatten(2)
    return x + m.gamma * torch.einsum("bij,bcj->bci", beta, v).reshape(x.shape)


def plain_sfe(m, x):
    first, second, third = block(m.narrow, x).chunk(3, dim=1)
    dilated, (row3, column3), (row5, column5) = m.branches
    parts = (
        block(dilated, first),
        block(column3, block(row3, second)),
        block(column5, block(row5, third)),
    )
    return (block(m.project, torch.cat(parts, 1), False) + block(m.shortcut, x, False)).relu()


def plain_dfe(m, x):
    channels = x.shape[1]
    for narrow, grouped, widen in m.steps:
        y = block(widen, block(grouped, block(narrow, x)), False)
        x = torch.cat([x[:, :channels] + y[:, :channels], x[:, channels:], y[:, channels:]], 1)
    return block(m.restore, x)


def plain_fpam(m, x):
    def doubled(small, like):
        large = small.repeat_interleave(2, 2).repeat_interleave(2, 3)
        return large[:, :, : like.shape[2], : like.shape[3]]

    def pyramid(level, above):
        own = m.levels[level].conv(F.max_pool2d(above, 2, ceil_mode=True)).relu()
        y = m.scales[level].conv(own)
        return doubled(y + pyramid(level + 1, own) if level < 3 else y, above)

    return m.direct.conv(x) + pyramid(0, x)


PLAIN = {SAM: plain_sam, SFE: plain_sfe, DFE: plain_dfe, FPAM: plain_fpam}
every_module = pytest.mark.parametrize("kind", PLAIN, ids=lambda kind: kind.__name__)


@every_module
@every_layout
@pytest.mark.parametrize(
    "shape", [(2, 32, 19, 38), (3, 5, 1, 7), (4, 1, 3, 1), (9, 20, 1, 1)], ids=str
)
def test_against_the_definition(any_device, kind, layout, shape):
    module, x = (
        randomise(kind(shape[1])).to(any_device),
        random_map(shape, any_device, layout=layout),
    )
    found = results(Call(module, lambda m, x: m(x)), [x], "fused")
    expected = results(Call(module, PLAIN[kind]).double(), [x.double()], "reference")
    assert_same_results(found, expected, rtol=1e-3, atol=2e-3, check_dtype=False)
    assert found["output"].squeeze().stride() == x.squeeze().stride()


@every_module
def test_accuracy(device, kind):
    assert_accurate(randomise(kind(64)).to(device), random_map((2, 64, 7, 9), device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sam_at_fessds_width(device, dtype):
    """V is wider than a GPU's shared memory, and is split into chunks."""
    module = randomise(SAM(512))
    module.query_key.weight.data /= 3
    assert_accurate(module.to(device, dtype), random_map((1, 512, 5, 7), device, dtype))


@every_module
def test_under_autocast(any_device, kind):
    module, x = randomise(kind(16)).to(any_device), random_map((2, 16, 9, 11), any_device)
    exact = results(module, [x], "reference")["output"]
    with torch.autocast(any_device.type, torch.bfloat16):
        found, eager = (results(module, [x], b)["output"] for b in ("fused", "reference"))
    assert found.dtype is eager.dtype
    assert (found - exact).norm() <= 2 * (eager - exact).norm()


@every_module
def test_a_wrong_channel_count(kind):
    with pytest.raises(ValueError, match=r"\(B, 16, H, W\).*\(1, 8, 4, 4\)"):
        kind(16)(torch.zeros(1, 8, 4, 4))
    with pytest.raises(ValueError, match="0"):
        kind(0)


def test_sam_starts_as_the_identity_and_runs_on_the_attention_kernel(launches):
    x = torch.randn(2, 16, 6, 5)
    with rsfast.use_backend("fused"):
        assert torch.equal(SAM(16)(x), x)
    assert "attention" in launches


def test_what_sam_keeps_for_backward_is_linear_in_the_positions(any_device):
    small, large = (
        Contender(
            sam_case((1, 64, side, side)), Setting(any_device), "fused", "channels-last"
        ).saved_bytes()
        for side in (32, 64)
    )
    assert large == 4 * small


def test_sams_peak_memory_at_64x64():
    """The scores of these two images would take 134 MB, and as much again for their gradient."""
    code = (
        "import resource, torch, rsfast\n"
        "module = rsfast.nn.SAM(64)\n"
        "step = lambda n: module(torch.randn(2, 64, n, n)).sum().backward()\n"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10\n"
        "step(16); before = peak(); step(64); print(peak() - before)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 64
