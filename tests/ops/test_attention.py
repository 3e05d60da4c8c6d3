import pytest
import torch

import rsfast
from rsfast import ops
from rsfast.diagnostics.accuracy import randomise
from rsfast.nn import MHSA
from tests.ops.helpers import Attention, assert_accurate, every_dtype, every_layout, random_map


@every_dtype
@every_layout
def test_accuracy(device, dtype, layout):
    module = randomise(MHSA(40, 2)).to(device, dtype)
    assert_accurate(module, random_map((1, 40, 7, 13), device, dtype, layout))


@pytest.mark.parametrize("size", [(1, 9), (9, 1), (1, 1), (8, 8)], ids=str)
def test_map_sizes(device, size):
    assert_accurate(randomise(MHSA(6, 2)).to(device), random_map((2, 6, *size), device))


@every_dtype
@pytest.mark.parametrize(("heads", "keys", "values"), [(1, 64, 512), (2, 10, 300), (2, 80, 6)])
def test_values_of_another_width(device, dtype, heads, keys, values):
    qkv = (0.5 * torch.randn(2, 37, 2 * keys + values)).to(device, dtype)
    assert_accurate(Attention(heads, value_channels=values, scale=1.0), qkv)


@every_dtype
@every_layout
def test_model_shape(native_device, dtype, layout):
    module = randomise(MHSA(256)).to(native_device, dtype)
    assert_accurate(module, random_map((1, 256, 20, 20), native_device, dtype, layout))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_gradients_when_the_values_share_an_offset(device, dtype):
    qkv = torch.randn(1, 90, 48)
    qkv[..., 16:] += 3
    assert_accurate(Attention(1), qkv.to(device, dtype))


def test_peaked_scores(device):
    assert_accurate(Attention(2), 4 * torch.randn(1, 100, 48, device=device))


def test_float16_with_large_q_and_k_is_finite(device):
    qkv = torch.full((1, 20, 192), 40.0, dtype=torch.float16, device=device)
    qkv[..., 128:].normal_()
    y = ops.attention(qkv.requires_grad_(), 1)
    y.sum().backward()
    torch.testing.assert_close(
        y, qkv[..., 128:].mean(1, keepdim=True).expand_as(y), atol=2e-3, rtol=0
    )
    assert qkv.grad.isfinite().all()


def test_saved_memory_is_linear_in_the_positions(native_device):
    qkv, sizes = torch.randn(1, 1024, 48, device=native_device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda _: qkv):
        ops.attention(qkv, 1, value_channels=32)
    assert sum(sizes) == 1024 * (48 + 32 + 2)


@pytest.mark.parametrize(("tokens", "expected"), [(16, []), (400, ["attention"])])
def test_sdpa_takes_only_the_shapes_where_it_is_faster(launches, tokens, expected):
    qkv = torch.randn(1, tokens, 96)
    with rsfast.use_backend("fused"):
        found = ops.attention(qkv, 4)
    assert launches == expected
    torch.testing.assert_close(found, ops.attention(qkv.double(), 4).float())


@pytest.mark.parametrize(("channels", "options"), [(10, {}), (15, {}), (20, {"value_channels": 5})])
def test_channels_that_do_not_split(channels, options):
    with pytest.raises(ValueError, match=f"{channels} channels do not split"):
        ops.attention(torch.randn(1, 4, channels), 2, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_too_large_for_the_cache(any_device, dtype):
    """On a CPU they get larger blocks of queries."""
    qkv = torch.randn(1, 2100, 2 * 8 + 500).to(any_device, dtype)
    assert_accurate(Attention(1, value_channels=500), qkv)
