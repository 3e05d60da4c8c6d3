import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rsfast.bands import INFRARED, RGB
from rsfast.data.images import image_size
from rsfast.data.rasters import Raster
from rsfast.data.resizing import fitted_size, read_resized
from tests.data.helpers import pixels_of

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)


def test_the_same_pixels_from_every_kind_of_source(tmp_path):
    sources = [
        PIXELS,
        Image.fromarray(PIXELS),
        np.dstack([PIXELS, PIXELS[..., 0]]),
        PIXELS[:, ::-1][:, ::-1],
    ]
    for suffix in ("png", "tif", "bmp"):
        Image.fromarray(PIXELS).save(tmp_path / f"a.{suffix}")
        sources += [tmp_path / f"a.{suffix}", str(tmp_path / f"a.{suffix}")]
    for source in sources:
        assert np.array_equal(pixels_of(source), PIXELS)


@pytest.mark.parametrize("shape", [(6, 10), (97, 64), (700, 451), (3, 8000), (1, 1)], ids=str)
def test_scaling_is_pillows(shape):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    )
    found = read_resized(Raster(image), fitted_size(image.size, 64)).permute(1, 2, 0).numpy()
    expected = image.resize(found.shape[1::-1], Image.Resampling.BILINEAR)
    assert max(found.shape) == 64
    np.testing.assert_allclose(found.astype(int), np.asarray(expected, int), rtol=0, atol=1)


def test_one_band_becomes_grey():
    for source in (PIXELS[..., 0], PIXELS[..., :1]):
        assert np.array_equal(pixels_of(source), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_size_and_pixels_follow_the_exif_orientation(tmp_path, suffix):
    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[274] = 255, 6
    Image.fromarray(stored).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert image_size(path) == (32, 64)
    assert np.abs(np.asarray(pixels_of(path), int) - np.rot90(stored, -1)).max() < 8
    assert np.array_equal(pixels_of(Image.open(path)), pixels_of(path))


def write_16_bit_colour_png(path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header, row = (
        struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        struct.pack(">B3H", 0, 2000, 900, 40),
    )
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(row))
        + chunk(b"IEND", b"")
    )


def test_deep_pixels_keep_their_low_bits(tmp_path):
    write_16_bit_colour_png(tmp_path / "colour.png")
    assert pixels_of(tmp_path / "colour.png", RGB, (), (0, 2550)).tolist() == [[[200, 90, 4]]]
    grey = PIXELS[..., 0].astype(np.uint16) * 8
    for name, values in {"a.tif": grey, "a.png": grey, "b.tif": grey.astype(np.float32)}.items():
        Image.fromarray(values).save(tmp_path / name)
        for source in (tmp_path / name, Image.fromarray(values), values):
            assert np.array_equal(pixels_of(source, RGB, (), (0, 2040)), PIXELS[..., [0, 0, 0]])


def test_a_truncated_file_is_named(tmp_path):
    Image.fromarray(PIXELS.repeat(20, 0).repeat(20, 1)).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(ValueError, match=r"cut\.jpg.*truncated"):
        pixels_of(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "webp"])
def test_the_header_alone_shows_a_truncated_file(tmp_path, suffix):
    Image.fromarray(PIXELS.repeat(20, 0).repeat(20, 1)).save(path := tmp_path / f"cut.{suffix}")
    whole = path.read_bytes()
    path.write_bytes(whole + b"a camera's trailer")
    assert image_size(path) == (200, 120)
    path.write_bytes(whole[: len(whole) * 3 // 4])
    with pytest.raises(ValueError, match=f"cut.{suffix} cannot be read"):
        image_size(path)


def test_infrared_is_a_grey_image_or_a_fourth_band_and_never_made_from_colours():
    four = np.dstack([PIXELS, PIXELS[::-1, :, 0]])
    for source in (four, four[..., 3], four[..., [3, 3, 3]]):
        assert np.array_equal(pixels_of(source, INFRARED), four[..., [3]])
    assert np.array_equal(pixels_of(four, RGB + INFRARED), four)
    for bands in (INFRARED, RGB + INFRARED):
        with pytest.raises(ValueError, match="infrared"):
            pixels_of(PIXELS, bands)
