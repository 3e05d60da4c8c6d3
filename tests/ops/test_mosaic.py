import numpy as np
import pytest
import torch
from PIL import Image

import rsfast
from rsfast import ops
from rsfast.diagnostics.accuracy import results
from rsfast.diagnostics.cases import mosaic_case
from rsfast.ops import kernels
from rsfast.ops.mosaic import _paint, padded_bands
from tests.ops.helpers import assert_accurate, every_dtype

PLAIN = torch.ones(1, 2)


def random_pool(slots, pixels, bands):
    return torch.randint(256, (slots, pixels, padded_bands(bands)), dtype=torch.uint8)


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_a_turned_and_enlarged_image_is_pillows(backend):
    pool = random_pool(2, 9 * 7, 3)
    patch = [1, 9, 7, 4, 2, 25, 29, 0, -1 / 3, 9 + 2 / 3, 1 / 3, 0, -4 / 3]
    with rsfast.use_backend(backend):
        found = ops.mosaic(pool, torch.tensor([[patch]]), PLAIN, (3, 32, 30), padding=114)
    expected = np.full((3, 32, 30), 114.0)
    for band, pixels in zip(expected, pool[1].T.float().numpy(), strict=False):
        turned = Image.fromarray(pixels.reshape(7, 9).copy()).transpose(Image.Transpose.ROTATE_90)
        band[2:29, 4:25] = turned.resize((21, 27), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(255 * found[0], expected, atol=1e-2)


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_colours_are_torchvisions(backend):
    colour = pytest.importorskip("torchvision.transforms.functional")
    pool, patch = random_pool(1, 64, 3), torch.tensor([[[0.0, 8, 8, 0, 0, 8, 8, 1, 0, 0, 0, 1, 0]]])
    with rsfast.use_backend(backend):
        found = ops.mosaic(pool, patch, torch.tensor([[1.2, 0.6]]), (3, 8, 8))
    image = pool[0, :, :3].T.reshape(3, 8, 8) / 255
    expected = colour.adjust_brightness(colour.adjust_saturation(image, 0.6), 1.2)
    torch.testing.assert_close(found[0], expected, rtol=0, atol=1e-4)  # its red is 0.2989


@every_dtype
@pytest.mark.parametrize("bands", [1, 3, 4, 5, 13])
@pytest.mark.parametrize("size", [9, 75])
def test_accuracy(native_device, dtype, bands, size):
    case = mosaic_case(3, bands, size)
    module, (colours,) = case.module().to(native_device), case.inputs()
    assert_accurate(module, colours.to(native_device, dtype))
    assert module(colours.to(native_device)).permute(0, 2, 3, 1).is_contiguous()


@pytest.mark.parametrize("bands", [3, 6])
@pytest.mark.parametrize("source", [(11, 13), (1, 13), (11, 1), (1, 1)], ids=str)
def test_overlapping_patches_under_any_affine_map(native_device, bands, source):
    corners = torch.rand(4, 7, 2) * 50 - 10
    own = torch.cat([torch.randint(3, (4, 7, 1)), torch.tensor(source).expand(4, 7, 2)], dim=2)
    rectangles = torch.cat([corners, corners + torch.rand(4, 7, 2) * 40 - 5], dim=2)
    patches = torch.cat([own, rectangles, torch.randn(4, 7, 6) / 3], dim=2)
    arguments = [
        t.to(native_device) for t in (random_pool(3, 150, bands), patches, 2 * torch.rand(4, 2))
    ]
    found = ops.mosaic(*arguments, (bands, 37, 45), 50)
    with rsfast.use_backend("reference"):
        torch.testing.assert_close(
            found, ops.mosaic(*arguments, (bands, 37, 45), 50), rtol=0, atol=2e-5
        )


def test_no_patch_reads_outside_the_pool(native_device):
    whole = torch.full((3, 40, 4), 255, dtype=torch.uint8, device=native_device)
    whole[1] = 0
    values = torch.tensor([0, 1, -1, 7, 39, 1e4, 3e9, -3e9, 1e38, torch.inf, -torch.inf, torch.nan])
    patches = values[torch.randint(len(values), (500, 2, 13))].to(native_device)
    patches[::2, :, 3:7] = torch.tensor([0.0, 0, 19, 5])
    assert ops.mosaic(whole[1:2], patches, patches.new_ones(500, 2), (3, 5, 19)).eq(0).all()


def test_rows_in_any_order_give_the_same_bits(native_device, monkeypatch):
    case = mosaic_case(3, 3, 75)
    module, colours = case.module().to(native_device), [t.to(native_device) for t in case.inputs()]
    expected = results(module, colours, "fused")["output"]
    monkeypatch.setattr(kernels, "TASK_STEP", 7919)
    assert torch.equal(results(module, colours, "fused")["output"], expected)


def test_opcheck(any_device):
    module = mosaic_case(1, 3, 9).module().to(any_device)
    arguments = (
        module.pool,
        module.patches.float(),
        PLAIN.to(any_device),
        [3, 9, 9],
        0.0,
        torch.half,
    )
    assert set(torch.library.opcheck(_paint.overload, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pool": torch.zeros(1, 4, 4)}, "uint8 pool"),
        ({"shape": (5, 8, 8)}, r"5 bands need .*8\)"),
        ({"patches": torch.zeros(1, 4, 12)}, r"\(1, 4, 13\)"),
        ({"colours": torch.zeros(2, 2)}, r"\(1, 2\)"),
        ({"dtype": torch.uint8}, "floating-point"),
    ],
)
def test_bad_arguments(launches, change, message):
    arguments = {"pool": random_pool(1, 4, 3), "patches": torch.zeros(1, 4, 13), "colours": PLAIN}
    with pytest.raises(ValueError, match=message):
        ops.mosaic(**arguments | {"shape": (3, 8, 8)} | change)
    assert launches == []
