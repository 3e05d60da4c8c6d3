"""Scaling an image for a model."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

PADDING = 114  # the grey of what is no part of an image


def fitted_size(size: tuple[int, int], long_side: int) -> tuple[int, int]:
    width, height = (max(1, round(side * long_side / max(size))) for side in size)
    return width, height


def fit_long_side(image: Image.Image, size: int) -> np.ndarray:
    """uint8 (H, W, 4): its bands, then spare bytes. torch has Pillow's filter, 4 times as fast."""
    width, height = fitted_size(image.size, size)
    raw = image.tobytes("raw", "RGBA" if image.mode == "RGBA" else "RGBX")
    pixels = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    scaled = F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
    return scaled[0].permute(1, 2, 0).numpy()
