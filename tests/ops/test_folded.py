"""A folded model's steps, on every build, against float64 formulas."""

import random

import pytest
import torch
import torch.nn.functional as F

from rsfast.diagnostics.accuracy import relative_error
from rsfast.ops import kernels
from rsfast.ops.decoding import candidates_of, decode, result_shape
from rsfast.ops.detection_loss.predictions import Level, Predictions
from rsfast.ops.folded import Addends, Filter, Footprint, Gate, launchers
from rsfast.ops.multibox_loss.predictions import PriorPredictions
from rsfast.ops.norm_act.activations import FUNCTIONS
from tests.ops.conftest import GPU
from tests.ops.helpers import every_dtype, random_boxes

ROUNDING = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


@pytest.fixture(params=[*kernels.instruction_sets(), GPU])
def device(request):
    if request.param == kernels.INTERPRETER:
        pytest.importorskip("triton")
    with kernels.use_instruction_set("" if request.param == "cuda" else request.param):
        yield torch.device("cuda" if request.param == "cuda" else "cpu")


def slice_of_map(shape, dtype, device, dense=False):
    """With NaN in the channels on both sides."""
    batch, channels, height, width = shape
    wider = torch.full((batch, height, width, channels + 5 * (not dense)), torch.nan).to(
        device, dtype
    )
    x = wider[..., 2 * (not dense) :][..., :channels].permute(0, 3, 1, 2)
    return x.copy_(torch.randn(shape)), wider


def check_convolution(
    device, dtype, shape, outputs, footprint, groups=1, addend=None, activation="silu"
):
    weight = torch.randn(outputs, shape[1] // groups, *footprint[:2])
    weight = (weight / weight[0].numel() ** 0.5).to(dtype).float().to(device)
    filter = Filter(weight, torch.randn(outputs).to(device), footprint, groups, activation, dtype)
    x, _ = slice_of_map(shape, dtype, device, dense=shape[1] < 8)
    exact = filter.convolve(x, weight.double(), filter.bias.double())
    (other, _), (y, around) = (slice_of_map(exact.shape, dtype, device) for _ in range(2))
    addends = Addends(after=other if addend == "after" else None)
    if addend == "gated":
        addends = Addends(other, torch.rand(exact.shape[:2]).to(device))
        exact += other * addends.gains[:, :, None, None].double()
    if addend == "halved":
        half = [*exact.shape[:2], *(-(-side // 2) for side in exact.shape[2:])]
        addends = Addends(slice_of_map(half, dtype, device)[0])
        exact += F.interpolate(addends.before.double(), scale_factor=2.0)[
            :, :, : y.shape[2], : y.shape[3]
        ]
    exact = FUNCTIONS[activation](exact, inplace=False) + (other if addend == "after" else 0)
    launchers(x).convolve(x, filter, addends, None, y.fill_(torch.nan))
    assert relative_error(y, exact) < ROUNDING[dtype] + 2e-6
    assert around.isnan().sum() == around.numel() - y.numel()


SAME = Footprint(3, 3, 1, 1, 1)
CASES = {
    "stem": ((2, 3, 13, 18), 16, Footprint(3, 3, 2, 1, 1)),
    "even stem": ((1, 4, 12, 9), 5, Footprint(6, 6, 2, 2, 2)),
    "pointwise": ((3, 32, 5, 7), 83, Footprint(1, 1), 1, "halved"),
    "winograd": ((2, 16, 13, 14), 70, SAME, 1, "gated"),
    "odd winograd": ((1, 19, 9, 21), 9, SAME, 1, "after", "relu"),
    "one pixel": ((1, 10, 1, 1), 12, SAME, 1, "after"),
    "odd inputs": ((1, 9, 3, 4), 4, Footprint(1, 1), 1, None, "identity"),
    "dilated": ((1, 6, 7, 5), 33, Footprint(3, 3, 1, 6, 6, 6), 1, None, "relu"),
    "strip": ((1, 8, 6, 5), 8, Footprint(1, 5, 1, 0, 2), 2, "after", "relu"),
    "depthwise": ((2, 21, 9, 8), 21, Footprint(5, 5, 2, 2, 2), 21, None, "hardswish"),
}


@every_dtype
@pytest.mark.parametrize("name", CASES)
def test_convolution(device, dtype, name):
    check_convolution(device, dtype, *CASES[name])


@pytest.mark.parametrize("build", kernels.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_random_convolutions_on_several_threads(build, dtype, monkeypatch):
    rng = random.Random(0)
    for _ in range(40):
        size, threads = rng.choice([1, 3, 3]), rng.choice([1, 2, 3, 4])
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        shape = (
            rng.randint(1, 2),
            rng.choice([2, 8, 24, 64, 130]),
            rng.randint(1, 26),
            rng.randint(1, 26),
        )
        footprint = Footprint(size, size, rng.choice([1, 1, 2]), size // 2, size // 2)
        outputs, addend = rng.choice([1, 16, 40, 128, 150]), rng.choice([None, "after", "gated"])
        with kernels.use_instruction_set(build):
            check_convolution("cpu", dtype, shape, outputs, footprint, 1, addend)


@every_dtype
@pytest.mark.parametrize(
    ("size", "stride", "padding", "ceil"), [(5, 1, 2, 0), (2, 2, 0, 1), (3, 2, 1, 0)]
)
def test_max_pool(device, dtype, size, stride, padding, ceil):
    x, _ = slice_of_map((2, 19, 7, 4), dtype, device)
    x[1, 3, 2, 2] = torch.nan
    footprint, expected = (
        Footprint(size, size, stride, padding, padding),
        F.max_pool2d(x.float(), size, stride, padding, 1, bool(ceil)),
    )
    assert footprint.result_size(7, 4, ceil=ceil) == expected.shape[2:]
    launchers(x).max_pool(x, footprint, y := slice_of_map(expected.shape, dtype, device)[0])
    torch.testing.assert_close(y.float(), expected, rtol=0, atol=0, equal_nan=True)


@every_dtype
def test_gate(device, dtype):
    x, _ = slice_of_map((2, 21, 11, 9), dtype, device)
    gate = Gate(*(torch.randn(shape).to(device) / 4 for shape in (21, 21, (21, 21), 21)))
    normed = x.double() * gate.scale[:, None, None] + gate.shift[:, None, None]
    exact = (
        (normed.mean((2, 3)) + normed.amax((2, 3))) @ gate.weight.double().T + gate.bias
    ).sigmoid()
    launchers(x).gate_gains(x, gate, gains := torch.empty(2, 21, device=device))
    assert relative_error(gains, exact) < 1e-6


@pytest.mark.parametrize("bands", [1, 3, 5])
@pytest.mark.parametrize("layout", ["planes", "pixels", "spare"])
def test_images_are_scaled_and_padded(device, bands, layout):
    pixels = torch.randint(256, (2, 5, 19, bands + (layout == "spare")), dtype=torch.uint8)
    images = pixels[..., :bands].permute(0, 3, 1, 2)
    y, _ = slice_of_map((2, bands, 8, 20), torch.float32, device, dense=True)
    launchers(y).take_images(images.contiguous() if layout == "planes" else images, 0.5, 114, y)
    assert torch.equal(y.cpu(), F.pad(images, (0, 1, 0, 3), value=114) / 2)


@pytest.mark.parametrize("classes", [1, 16, 37])
@pytest.mark.parametrize("has_priors", [False, True])
def test_decoding(device, classes, has_priors):
    kind, anchors = Predictions, [Level(8, 3, 5), Level(16, 2, 3)]
    if has_priors:
        kind, anchors = PriorPredictions, random_boxes(21).to(device)
    logits = [
        torch.randn(2, 21, n).to(device) * 3
        for n in (4 if has_priors else 64, classes + has_priors)
    ]
    exact = kind(
        *(t.double() for t in logits), anchors.double() if has_priors else anchors
    ).decode()
    predictions, conf = kind(*logits, anchors), exact[:, 4:].amax(1).quantile(0.51).float()
    whole, table = (
        torch.zeros(result_shape(predictions, logits[1].shape[2], flag), device=device)
        for flag in (False, True)
    )
    decode(predictions, None, whole), decode(predictions, conf, table)
    torch.testing.assert_close(whole.double(), exact, rtol=1e-5, atol=2e-5)
    expected = candidates_of(exact)
    expected[..., [0, 1, 2, 3, 5]] *= expected[..., 4:5] > conf
    torch.testing.assert_close(table.double(), expected, rtol=1e-5, atol=5e-5)
    logits[1][1, 4, -1] = torch.nan
    decode(predictions, conf, table)
    assert table[..., 4].isnan().nonzero().tolist() == [[1, 4]]
