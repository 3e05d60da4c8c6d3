"""Reading images as 8-bit RGB, upright as a viewer shows them, and scaling them for a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageMode, ImageOps

from rsfast.files import StrPath

ImageSource = StrPath | Image.Image | np.ndarray

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
BANDS, PADDING = 3, 114


def list_files(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    """Suffixes match in any case. Hidden files, such as macOS's `._*`, are left out."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and path.is_file()
    )


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no image {path}.")
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def image_size(path: StrPath) -> tuple[int, int]:
    """Width and height of `read_image(path)`, without decoding it where the format allows."""
    with _opened(path) as image:
        # Pillow turns TIFFs by itself.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        turned = image.format != "TIFF" and orientation in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def read_image(source: ImageSource) -> Image.Image:
    """From a path, a PIL image, or a uint8 array of (H, W) or (H, W, bands) in RGB order."""
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    if not isinstance(source, np.ndarray):
        with _opened(source) as image:
            return _upright_rgb(image, in_place=True)
    bands = source.shape[2:]
    is_image = source.ndim >= 2 and source.size > 0 and bands in ((), (1,), (3,), (4,))
    if source.dtype != np.uint8 or not is_image:
        raise ValueError(
            "An image array must be uint8, and (H, W) or (H, W, bands) with 1, 3 or 4 bands, "
            f"not {source.dtype} of shape {source.shape}."
        )
    return _upright_rgb(Image.fromarray(source[..., 0] if bands == (1,) else source))


def _upright_rgb(image: Image.Image, *, in_place: bool = False) -> Image.Image:
    if _is_deep(image):
        raise ValueError("The image has more than 8 bits a band. Scale it to 8 bits first.")
    if in_place:  # copies would take as long as the decoding
        ImageOps.exif_transpose(image, in_place=True)
    else:
        image = ImageOps.exif_transpose(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_deep(image: Image.Image) -> bool:
    """Pillow would clip such pixels or keep their top byte: a white or a black picture."""
    if image.format == "TIFF":
        return max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (1,))) > 8
    if image.format == "PNG" and ";16" in str(getattr(image, "tile", "")):
        return True
    return np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1


def fit_long_side(image: Image.Image, size: int) -> np.ndarray:
    """uint8 (H, W, 4): RGB and a spare byte. torch has Pillow's filter, at four times its speed."""
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    scaled = F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
    return scaled[0].permute(1, 2, 0).numpy()
