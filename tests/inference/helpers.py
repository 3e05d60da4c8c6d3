"""A detector that cannot err, so that only the tiles and the map can."""

import numpy as np
import torch

import rsfast
from rsfast.inference import Detections, Detector
from rsfast.models.weights import Weights


def painted(boxes, size):
    """Each box in a colour of its own, on a ground that is not flat."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[::2, :, 2] = 9
    for number, (x1, y1, x2, y2) in enumerate(boxes, start=1):
        pixels[y1:y2, x1:x2] = *divmod(number, 256), 255
    return pixels


class Colours(Detector):
    """It finds the part of each painted box that a tile shows."""

    folded = None

    def __init__(self, imgsz=200, names=("thing",)):
        with torch.device("meta"):
            model = rsfast.create_model("yolov3-tiny", len(names))
        super().__init__(Weights(model, names, imgsz, fits_up_to=0), "float32")
        self.device, self.tiles = torch.device("cpu"), []

    def detect(self, images, options):
        self.tiles += images
        return [self._find(image) for image in images]

    def _find(self, image):
        high, low, blue = image.pixels.numpy().astype(int)
        ys, xs = np.nonzero(blue == 255)
        numbers, owners = np.unique(high[ys, xs] * 256 + low[ys, xs], return_inverse=True)
        hulls = np.full((len(numbers), 4), -np.inf)
        np.maximum.at(hulls, owners, np.column_stack([-xs, -ys, xs + 1, ys + 1]))
        rows = np.column_stack([np.abs(hulls), 1 - numbers / 1e5, numbers % len(self.names)])
        return Detections.of(torch.from_numpy(rows), self.names)
