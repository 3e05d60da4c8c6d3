"""Scenes made of NWPU VHR-10's images, and one run over a scene in a process of its own."""

import json
import re
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import rsfast
from benchmarks.peer import ultralytics
from rsfast.data import Sample
from rsfast.data.windows import Window

TILE = 640


def shelves(samples, width):
    """Rows of images side by side. Each is its pixels, and each sample with its left edge."""
    row, left = [], 0
    for sample in samples:
        if row and left + sample.size[0] > width:
            yield _shelf(row, width), row
            row, left = [], 0
        row.append((sample, left))
        left += sample.size[0]
    yield _shelf(row, width), row


def _shelf(row, width):
    pixels = np.zeros((max(sample.size[1] for sample, _ in row), width, 3), np.uint8)
    for sample, left in row:
        pixels[Window(left, 0, *sample.size).slices] = Image.open(sample.image).convert("RGB")
    return pixels


def _created(path, width, height, **options):
    import rasterio

    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 400_000, 0, -0.5, 5e6)}
    return rasterio.open(path, "w", "GTiff", width, height, 3, dtype="uint8", **place, **options)


def write_mosaic(path, samples, width=9000):
    """Every image once. Returns the scene as one sample."""
    rows, boxes, top = list(shelves(samples, width)), [], 0
    with _created(path, width, sum(len(pixels) for pixels, _ in rows)) as file:
        for pixels, row in rows:
            file.write(pixels.transpose(2, 0, 1), window=((top, top + len(pixels)), (0, width)))
            boxes += [sample.boxes + np.tile([left, top], 2) for sample, left in row]
            top += len(pixels)
    return Sample(path, np.concatenate(boxes), np.concatenate([s.labels for s in samples]))


def write_square(path, samples, side):
    """In compressed strips, and filled to every edge, so that no tile is skipped."""
    images, top = cycle([np.asarray(Image.open(s.image).convert("RGB")) for s in samples]), 0
    with _created(
        path, side, side, compress="deflate", zlevel=1, num_threads="all_cpus", bigtiff="if_safer"
    ) as file:
        while top < side:
            height, row = min(500, side - top), []
            while sum(part.shape[1] for part in row) < side:
                if len(image := next(images)) >= height:
                    row.append(image[:height])
            pixels = np.hstack(row)[:, :side].transpose(2, 0, 1)
            file.write(pixels, window=((top, top + height), (0, side)))
            top += height


def run_over(way, weights, scene, device):
    """Its seconds, the MB that it took above the loaded model, and its count of boxes."""
    command = [sys.executable, "-m", __name__, way, weights, scene, str(device)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def _megabytes(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _main(way, weights, scene, device):
    if way == "rsfast":
        detector = rsfast.load(weights, device)
    else:
        ultralytics()
        from sahi import AutoDetectionModel
        from sahi.predict import get_sliced_prediction

        model = AutoDetectionModel.from_pretrained(
            "ultralytics", weights, confidence_threshold=0.25, device=device, image_size=TILE
        )
        threads = torch.get_num_threads()
        model.perform_inference(np.zeros((TILE, TILE, 3), np.uint8))
        torch.set_num_threads(threads)  # its first prediction chooses its own number
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, start = _megabytes("VmRSS"), time.perf_counter()
    if way == "rsfast":
        found = detector.predict(scene, scale=1)
    else:
        options = {"perform_standard_pred": False, "verbose": 0}
        found = get_sliced_prediction(
            scene, model, TILE, TILE, 0.2, 0.2, **options
        ).object_prediction_list
    print(json.dumps([time.perf_counter() - start, _megabytes("VmHWM") - before, len(found)]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
