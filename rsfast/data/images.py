"""Image files: finding them, reading their headers, and which library decodes each."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from struct import error as StructError
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageMode, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from rsfast.bands import INFRARED, RGB, Bands
from rsfast.files import StrPath

ImageSource = StrPath | Image.Image | np.ndarray

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
SUFFIXES = (*PICTURE_SUFFIXES, ".jp2")
PAIRED = re.compile(r"_(co|ir)(?=\.\w+$)")  # VEDAI's colour and infrared files of one scene
ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
MOST_PIXELS_AT_ONCE = 32_000_000  # GDAL reads a larger JPEG or PNG row by row
# GDAL is given the one driver that a file's start or suffix asks for, since some others open URLs.
_DRIVERS = {".jp2": "JP2OpenJPEG", ".vrt": "VRT"}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PLUGINS = {b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile, b"\x89PN": PngImagePlugin.PngImageFile}


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, upright
    orientation: int  # EXIF's, where 1 is upright as stored
    deep: bool  # whether a band has more than 8 bits
    bands: int


def list_files(folder: Path) -> list[Path]:
    """Suffixes match in any case. Hidden files, such as macOS's `._*`, are left out."""
    return sorted(path for path in folder.iterdir() if is_image_name(path) and not path.is_dir())


def is_image_name(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def files_for(path: Path, bands: Bands) -> list[Path]:
    """Those that hold these bands of a scene: one, or both of a pair."""
    if bands not in (INFRARED, RGB + INFRARED) or not PAIRED.search(path.name):
        return [path]
    kinds = ["_ir"] if bands == INFRARED else ["_co", "_ir"]
    return [path.with_name(PAIRED.sub(kind, path.name)) for kind in kinds]


@contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Whatever a decoder raises becomes a ValueError with the file's name."""
    try:
        yield
    except (OSError, SyntaxError, ValueError, StructError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read: {error.__cause__ or error}") from None


@contextmanager
def opened(path: StrPath) -> Iterator[Image.Image | str]:
    """The image, not yet decoded, or else the name of the GDAL driver that has to read it."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no image {path}.")
    with naming(path), open(path, "rb") as file:
        start = file.read(16)
        driver = _DRIVERS.get(Path(path).suffix.lower())
        if start[:4] in _TIFF_STARTS:  # GDAL knows no orientation
            driver = None if _tiff_orientation(file, start) in range(2, 9) else "GTiff"
        if driver:
            yield driver
            return
        file.seek(0)
        plugin = _PLUGINS.get(start[:3])  # which, unlike Image.open, takes any size
        with plugin(file) if plugin else _open_other(path) as image:
            is_large = image.width * image.height > MOST_PIXELS_AT_ONCE
            suits_gdal = image.format in ENDINGS and orientation_of(image) == 1
            if suits_gdal and (is_large or _loses_bits(image)):
                yield str(image.format)
                return
            if _loses_bits(image):
                raise ValueError("it has both deep pixels and an orientation. Save it upright")
            if image.width * image.height > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
                raise ValueError("it is too large to be turned upright. Save it upright")
            yield image


def _open_other(path: StrPath) -> Image.Image:
    try:
        return Image.open(path)
    except (Image.UnidentifiedImageError, ImportError):  # Ultralytics' patch of it raises that
        raise ValueError("it is not an image in a known format") from None


def map_driver_for(path: Path) -> str | None:
    """That which reads the file's place on the map, if it may have one."""
    with opened(path) as image:
        if isinstance(image, str):
            return image
        driver, suffix = image.format if orientation_of(image) == 1 else None, path.suffix.lower()
    endings = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", f"{path.suffix}.aux.xml")
    has_sidecar = any(
        path.with_name(path.stem + e).exists() for x in endings for e in (x, x.upper())
    )
    return driver if driver in ENDINGS and has_sidecar else None


def read_header(path: StrPath) -> Header:
    """It refuses a truncated file, but decodes only one that does not end as its format does."""
    with opened(path) as image:
        if not isinstance(image, str):
            orientation, size = orientation_of(image), image.size
            if orientation > 4 and image.format != "TIFF":  # Pillow turns TIFFs by itself
                size = size[::-1]
            bands = 3 if image.mode in ("P", "CMYK") else len(image.getbands())
            if not _ends_well(path, image.format):
                image.load()
            return Header(size, orientation, _is_deep(image), bands)
    from rsfast.data.rasters.gdal import GdalSource

    with GdalSource(Path(path), image) as source:
        if image in ENDINGS and not _ends_well(path, image):
            source.read_last_row()
        return Header(source.size, 1, source.dtype != np.uint8, len(source.roles))


def image_size(path: StrPath) -> tuple[int, int]:
    """Width and height, upright."""
    return read_header(path).size


def orientation_of(image: Image.Image) -> int:
    if image.format == "JPEG" and not any(key in image.info for key in ("exif", "xmp")):
        return 1
    # A PNG's own method would decode it, to look behind the pixels, where the standard has no EXIF.
    found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return int(found) if found and found in range(1, 9) else 1


def _tiff_orientation(file: IO[bytes], start: bytes) -> Any:
    """It refuses a file that ends before its last strip or tile."""
    if start.startswith(b"MM\0+"):  # which Pillow cannot parse
        return 1
    tags = TiffImagePlugin.ImageFileDirectory_v2(start if b"+" in start[:4] else start[:8])
    names, length = ExifTags.Base, file.seek(0, os.SEEK_END)
    if tags.next < length:
        file.seek(tags.next)
        tags.load(file)
    starts = tags.get(names.StripOffsets) or tags.get(names.TileOffsets, ())
    counts = tags.get(names.StripByteCounts) or tags.get(names.TileByteCounts, ())
    if not len(tags) or max(map(sum, zip(starts, counts, strict=False)), default=0) > length:
        raise ValueError("the file is truncated")
    return tags.get(names.Orientation)


def _ends_well(path: StrPath, format: str | None) -> bool:
    if (ending := ENDINGS.get(format or "")) is None:
        return format in ("WEBP", "TIFF")  # which do not open unless they are whole
    with open(path, "rb", buffering=0) as file:
        file.seek(-len(ending), os.SEEK_END)
        return file.read() == ending


def _is_deep(image: Image.Image) -> bool:
    return np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1


def _loses_bits(image: Image.Image) -> bool:
    """Of 16-bit colours, Pillow would keep the top byte."""
    return (
        not _is_deep(image) and ";16" in str(getattr(image, "tile", "")) and image.format != "BMP"
    )
