"""Whatever a file's depth, band order or emptiness, a model gets the right picture."""

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.env import get_gdal_config

from rsfast.bands import ALL, INFRARED, RGB, bands_named, text_of
from rsfast.data import images, rasters
from rsfast.data.rasters import Raster
from rsfast.data.resizing import read_resized
from rsfast.data.synthetic import draw_scene
from rsfast.data.windows import Window
from tests.data.helpers import pixels_of, write_raster

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore::rasterio.errors.NotGeoreferencedWarning"
)

PICTURE = np.array(draw_scene(120, np.random.default_rng(3))[0])[:90]
WIDE, INFRA = PICTURE.astype(np.uint16), PICTURE[::-1, :, 1] // 2
INFRA[:30] = 0  # water
SEEN = np.arange(120) >= np.full((90, 1), 50)

FORMS = {
    "11 bits": (WIDE * 8, {}),
    "16 bits, big-endian": (WIDE * 257, {"endianness": "big"}),
    "big BigTIFF": (PICTURE, {"bigtiff": "yes", "endianness": "big"}),
    "tiled BigTIFF": (
        PICTURE,
        {"bigtiff": "yes", "tiled": True, "blockxsize": 16, "blockysize": 32},
    ),
    "8 bits in int32": (PICTURE.astype(np.int32), {"interleave": "band", "compress": "lzw"}),
    "fractions": (np.float32(PICTURE / 255), {}),
    "float64": (PICTURE.astype(np.float64), {}),
    "BGR tags": (PICTURE[..., ::-1], {"tags": "blue green red"}),
    "BGR descriptions": (PICTURE[..., ::-1], {"descriptions": ("Blue", "Green", "Red")}),
    "infrared tagged alpha": (np.dstack([PICTURE, INFRA]), {}),
    "eight bands": (
        np.dstack([INFRA, WIDE[..., 2], WIDE[..., 1], INFRA, WIDE[..., 0], *[INFRA] * 3]) * 8,
        {"descriptions": ("coastal", "blue", "green", "yellow", "red", "red edge", "nir1", "nir2")},
    ),
    "16-bit PNG": (WIDE * 257, {"driver": "PNG"}),
    "JPEG 2000": (WIDE * 8, {"driver": "JP2OpenJPEG", "reversible": "yes", "quality": 100}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_picture_in_every_form(tmp_path, form):
    values, options = FORMS[form]
    suffix = {"PNG": "png", "JP2OpenJPEG": "jp2"}.get(options.get("driver"), "tif")
    path = write_raster(tmp_path / f"é ?#%20.{suffix}", values, **options)
    assert np.abs(pixels_of(path) - WIDE.astype(int)).max() <= 1
    assert images.read_header(path) == ((120, 90), 1, values.dtype != np.uint8, values.shape[2])


@pytest.mark.parametrize("mode", ["P", "L", "1", "CMYK"])
def test_palettes_and_other_modes_are_as_pillow_shows_them(tmp_path, mode):
    (image := Image.fromarray(PICTURE).convert(mode)).save(tmp_path / "a.tif")
    assert np.array_equal(pixels_of(tmp_path / "a.tif"), image.convert("RGB"))


def test_bands_are_chosen_and_a_guess_is_told(tmp_path):
    path = write_raster(tmp_path / "a.tif", values := FORMS["eight bands"][0])
    assert np.array_equal(pixels_of(path, bands_named("5,3,2"), (), (0, 2040)), PICTURE)
    assert np.array_equal(pixels_of(path, ALL, (), (0, 2040)), values // 8)
    with pytest.warns(UserWarning, match="8 bands.*--bands"):
        pixels_of(path)
    with pytest.raises(ValueError, match=r"a\.tif has 8 bands, and so no band 9"):
        pixels_of(path, bands_named([9]))
    four = write_raster(tmp_path / "b.tif", FORMS["infrared tagged alpha"][0])
    assert np.array_equal(pixels_of(four, RGB + INFRARED), np.dstack([PICTURE, INFRA]))
    assert [text_of(bands_named(t)) for t in ("RGB", "5, 3, 2", "nir,red")] == [
        "rgb",
        "5,3,2",
        "infrared,red",
    ]
    for text in ("0,1", "", "rgb,4", "1.5"):
        with pytest.raises(ValueError, match="bands must be"):
            bands_named(text)


DULL = WIDE * 4 + 7000  # which has to be stretched
EMPTINESS = {
    "nodata 0": (np.where(SEEN[..., None], DULL, 0), {"nodata": 0}),
    "nodata 65535": (np.where(SEEN[..., None], DULL, 65535), {"nodata": 65535}),
    "NaN": (np.where(SEEN[..., None], np.float32(DULL), np.nan), {}),
    "the least float": (np.where(SEEN[..., None], np.float32(DULL), -3.4e38), {"nodata": -3.4e38}),
    "alpha": (
        np.dstack([np.where(SEEN[..., None], DULL, 999), SEEN * np.uint16(255)]),
        {"tags": "red green blue alpha"},
    ),
    "mask": (np.where(SEEN[..., None], DULL, 60000), {"mask": SEEN}),
}


@pytest.mark.parametrize("kind", [*EMPTINESS, "external mask"])
def test_empty_pixels_stay_out_of_the_scaling(tmp_path, kind):
    values, options = EMPTINESS[kind.removeprefix("external ")]
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "mask"):
        found = pixels_of(write_raster(tmp_path / "a.tif", values, **options))
    assert np.array_equal(found[:, 50:], pixels_of(DULL[:, 50:]))
    assert (found[:, 50:].min(), found[:, 50:].max(), np.ptp(found[:, :50])) == (0, 255, 0)


def test_a_white_roof_in_a_nodata_255_file_stays_white(tmp_path):
    picture = PICTURE.copy()
    picture[10:20, 10:20], picture[30:40, 10:20, 0] = 255, 255
    assert np.array_equal(pixels_of(write_raster(tmp_path / "a.tif", picture, nodata=255)), picture)


def test_one_scaling_serves_the_whole_scene_even_if_its_data_is_a_speck(tmp_path):
    scene = np.zeros((1600, 1600), np.uint16)
    scene[70:100, 70:100] = DULL[:30, :30, 0]
    with Raster(write_raster(tmp_path / "a.tif", scene, nodata=0, compress="lzw")) as raster:
        assert 7000 < raster.scaling[0][0] < raster.scaling[0][1] < 8020
        assert np.array_equal(raster.read(Window(80, 75, 9, 5)), raster.read()[75:80, 80:89])


def test_a_stored_scaling_holds_unless_the_units_differ():
    stored = ((0.0, 4080.0),) * 3
    assert np.array_equal(pixels_of(WIDE * 8, RGB, stored), (WIDE + 1) // 2)
    assert np.array_equal(pixels_of(PICTURE, RGB, stored), PICTURE)
    with pytest.warns(UserWarning, match="other units"):
        assert np.array_equal(pixels_of(PICTURE / 255, RGB, stored), PICTURE)


@pytest.mark.parametrize("reduction", [1, 3, 7])
@pytest.mark.parametrize("options", [{}, {"tiled": True, "blockxsize": 16, "blockysize": 16}])
def test_pieces_and_reductions_fit_together(tmp_path, monkeypatch, reduction, options):
    monkeypatch.setattr(rasters, "PIECE_BYTES", 4000)
    path, cache = (
        write_raster(tmp_path / "a.tif", WIDE, **options),
        get_gdal_config("GDAL_CACHEMAX"),
    )
    found = Raster(path, limits=(0, 255), window=Window(5, 3, 110, 80)).read(
        Window(1, 2, 101, 75), reduction
    )
    assert np.array_equal(found, Image.fromarray(PICTURE[5:80, 6:107]).reduce(reduction))
    assert get_gdal_config("GDAL_CACHEMAX") == cache


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_large_picture_is_read_by_rows_and_its_truncation_shows(tmp_path, monkeypatch, suffix):
    Image.fromarray(PICTURE).save(path := tmp_path / f"a.{suffix}", subsampling=0)
    whole = pixels_of(path).astype(int)
    monkeypatch.setattr(images, "MOST_PIXELS_AT_ONCE", 100)
    assert Raster(path).source.is_sequential
    assert np.abs(pixels_of(path) - whole).max() <= 3 * (suffix == "jpg")
    path.write_bytes(path.read_bytes()[:-900])
    for read in (pixels_of, images.read_header):
        with pytest.raises(ValueError, match=rf"a\.{suffix} cannot be read"):
            read(path)


def test_what_cannot_be_an_image_is_refused(tmp_path):
    (tmp_path / "a.tif").write_text('<VRTDataset rasterXSize="9" rasterYSize="9"></VRTDataset>')
    rasterio.open(
        tmp_path / "b.tif", "w", "GTiff", 2**21, 1, 1, dtype="uint8", sparse_ok=True
    ).close()
    cases = {
        "cannot be read": tmp_path / "a.tif",
        "limits are": tmp_path / "b.tif",
        "complex64": write_raster(tmp_path / "c.tif", PICTURE.astype(np.complex64)),
        "bands\\), not": PICTURE.transpose(2, 0, 1),
    }
    for message, source in cases.items():
        with pytest.raises(ValueError, match=message):
            Raster(source)


def test_real_files(nwpu):
    folder = nwpu.parent / "geotiff"
    for name in ("cogeo", "town_alpha", "town_extmask", "world.rgb"):
        with rasterio.open(folder / f"{name}.tif") as file:
            expected = file.read([1, 2, 3]) * (file.dataset_mask() > 0)
        assert np.array_equal(pixels_of(folder / f"{name}.tif"), expected.transpose(1, 2, 0))
    landsat = pixels_of(folder / "uint16_untagged.tif")
    assert 20 < np.median(landsat[landsat.any(2)]) < 200
    assert Raster(folder / "RGBA.uint16.tif").choice.indexes == [2, 1, 0]
    assert not pixels_of(folder / "all-nodata.tif").any()
    assert pixels_of(folder / "float_nan.tif").shape == (2, 3, 3)
    trees = nwpu.parent / "trees/OSBS_029.tif"
    assert np.array_equal(pixels_of(trees), Image.open(trees))


def test_every_layout_is_resized_to_the_same_pixels(tmp_path):
    opaque = np.dstack([PICTURE, np.full((90, 120), 255, np.uint8)])
    sources = [
        PICTURE,
        opaque,
        Image.fromarray(PICTURE),
        write_raster(tmp_path / "a.tif", PICTURE),
        WIDE,
    ]
    for size in ((64, 48), (200, 150)):
        first, *others = (read_resized(Raster(source), size) for source in sources)
        assert [first.equal(other) for other in others] == [True] * 4
