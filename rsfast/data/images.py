"""Reading 8-bit images, upright as a viewer shows them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageMode, ImageOps

from rsfast.bands import INFRARED, RGB, Bands
from rsfast.files import StrPath

ImageSource = StrPath | Image.Image | np.ndarray

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
PAIRED = re.compile(r"_(co|ir)(?=\.\w+$)")  # VEDAI's colour and infrared files of one scene
TOO_DEEP = "The image has more than 8 bits a band. Scale it to 8 bits first."
ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, upright
    orientation: int  # EXIF's, where 1 is upright as stored
    deep: bool


def list_files(folder: Path) -> list[Path]:
    """Suffixes match in any case. Hidden files, such as macOS's `._*`, are left out."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()
    )


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no image {path}.")
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def read_header(path: StrPath) -> Header:
    """It refuses a truncated file, but decodes only one that does not end as its format does."""
    with _opened(path) as image:
        orientation, size = _orientation(image), image.size
        if orientation > 4 and image.format != "TIFF":  # Pillow turns TIFFs by itself
            size = size[::-1]
        header = Header(size, orientation, _is_deep(image))
        if not _ends_well(image):
            image.load()
        return header


def image_size(path: StrPath) -> tuple[int, int]:
    """Width and height of `read_image(path)`."""
    return read_header(path).size


def _orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and not any(key in image.info for key in ("exif", "xmp")):
        return 1
    # A PNG's own method would decode it, to look behind the pixels, where the standard has no EXIF.
    found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return int(found) if found and found in range(1, 9) else 1


def _ends_well(image: Any) -> bool:
    length = image.fp and image.fp.seek(0, os.SEEK_END)
    if image.format == "TIFF":
        tags, names = image.tag_v2, ExifTags.Base
        starts = tags.get(names.StripOffsets) or tags.get(names.TileOffsets, ())
        counts = tags.get(names.StripByteCounts) or tags.get(names.TileByteCounts, ())
        return max(map(sum, zip(starts, counts, strict=False)), default=length + 1) <= length
    if (ending := ENDINGS.get(image.format)) is None:
        return image.format == "WEBP"  # which does not open unless it is whole
    image.fp.seek(-len(ending), os.SEEK_END)
    return image.fp.read() == ending


def files_for(path: Path, bands: Bands) -> list[Path]:
    """Those that hold these bands of a scene: one, or both of a pair."""
    if bands == RGB or not PAIRED.search(path.name):
        return [path]
    kinds = ["_ir"] if bands == INFRARED else ["_co", "_ir"]
    return [path.with_name(PAIRED.sub(kind, path.name)) for kind in kinds]


def read_image(source: ImageSource, bands: Bands = RGB) -> Image.Image:
    """From a path, a PIL image, or a uint8 array of (H, W) or (H, W, bands) in RGB order.

    Infrared alone comes as grey in an RGB image, and beside the colours as the A of an RGBA one.
    """
    if isinstance(source, Image.Image):
        return _with_bands(_upright(source), bands)
    if not isinstance(source, np.ndarray):
        first, *second = files_for(Path(source), bands)
        with _opened(first) as image:
            upright = _upright(image, in_place=True)
            if not second:
                return _with_bands(upright, bands)
        colours, infrared = _with_bands(upright, RGB), read_image(second[0], INFRARED)
        if colours.size != infrared.size:
            raise ValueError(f"{first} and {second[0].name} differ in size.")
        return Image.merge("RGBA", [*colours.split(), infrared.getchannel(0)])
    depth = source.shape[2:]
    is_image = source.ndim >= 2 and source.size > 0 and depth in ((), (1,), (3,), (4,))
    if source.dtype != np.uint8 or not is_image:
        raise ValueError(
            "An image array must be uint8, and (H, W) or (H, W, bands) with 1, 3 or 4 bands, "
            f"not {source.dtype} of shape {source.shape}."
        )
    return _with_bands(Image.fromarray(source[..., 0] if depth == (1,) else source), bands)


def _upright(image: Image.Image, *, in_place: bool = False) -> Image.Image:
    if _is_deep(image):
        raise ValueError(TOO_DEEP)
    turned = _orientation(image) != 1
    image.load()
    if not in_place:  # a copy takes as long as the decoding
        image = image.copy()
    if turned:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _with_bands(image: Image.Image, bands: Bands) -> Image.Image:
    has_fourth = image.mode in ("RGBA", "RGBX")
    if bands == RGB + INFRARED:
        if not has_fourth:
            raise ValueError("The model reads red, green, blue and infrared, so it needs 4 bands.")
        return Image.merge("RGBA", image.split())
    colours = image if image.mode == "RGB" else image.convert("RGB")
    if bands == RGB:
        return colours
    if bands != INFRARED:
        raise ValueError(f"rsfast cannot read the bands {', '.join(bands)} from an image.")
    red, green, blue = colours.split()
    if red.tobytes() == green.tobytes() == blue.tobytes():
        return colours
    if not has_fourth:
        raise ValueError("The model reads infrared, so it needs a grey image or a fourth band.")
    return image.getchannel(3).convert("RGB")


def _is_deep(image: Image.Image) -> bool:
    """Pillow would clip such pixels or keep their top byte: a white or a black picture."""
    if image.format == "TIFF":
        return max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (1,))) > 8
    if image.format == "PNG" and ";16" in str(getattr(image, "tile", "")):
        return True
    return np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1
