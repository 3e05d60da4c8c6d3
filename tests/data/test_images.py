import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rsfast.bands import INFRARED, RGB
from rsfast.data.images import image_size, read_image
from rsfast.data.resizing import fit_long_side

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
        assert np.array_equal(read_image(source), PIXELS)


@pytest.mark.parametrize("shape", [(6, 10), (97, 64), (700, 451), (3, 9000), (1, 1)], ids=str)
def test_scaling_is_pillows(shape):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    )
    found = fit_long_side(image, 64)[..., :3]
    expected = image.resize(found.shape[1::-1], Image.Resampling.BILINEAR)
    assert max(found.shape) == 64
    np.testing.assert_allclose(found.astype(int), np.asarray(expected, int), rtol=0, atol=1)


def test_one_band_becomes_grey():
    for source in (PIXELS[..., 0], PIXELS[..., :1]):
        assert np.array_equal(read_image(source), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_size_and_pixels_follow_the_exif_orientation(tmp_path, suffix):
    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[274] = 255, 6
    Image.fromarray(stored).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert image_size(path) == (32, 64)
    assert np.abs(np.asarray(read_image(path), int) - np.rot90(stored, -1)).max() < 8
    assert np.array_equal(read_image(read_image(path)), read_image(path))  # it is turned only once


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


def test_deep_pixels_are_refused_and_not_clipped(tmp_path):
    write_16_bit_colour_png(tmp_path / "colour.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 8).save(tmp_path / "grey.tif")
    Image.fromarray(PIXELS[..., 0].astype(np.float32)).save(tmp_path / "float.tif")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}.*more than 8 bits"):
            read_image(path)
    with pytest.raises(ValueError, match="uint16"):
        read_image(PIXELS.astype(np.uint16))


def test_a_truncated_file_is_named(tmp_path):
    Image.fromarray(PIXELS.repeat(20, 0).repeat(20, 1)).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(ValueError, match=r"cut\.jpg.*truncated"):
        read_image(path)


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
        assert np.array_equal(read_image(source, INFRARED), four[..., [3, 3, 3]])
    assert np.array_equal(fit_long_side(read_image(four, RGB + INFRARED), 10), four)
    for bands in (INFRARED, RGB + INFRARED):
        with pytest.raises(ValueError, match="infrared"):
            read_image(PIXELS, bands)
