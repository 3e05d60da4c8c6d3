"""`rsfast data` on a folder of DIOR's size and layout, and on ten times that."""

import json
import os
import random
import shutil
import subprocess
import sys
import time

import pytest
from PIL import Image

from benchmarks.report import Scan

FILES, BOXES_A_FILE, CLASSES, SECONDS = 23_000, 8.2, 20, 10
IMAGES_AN_INODE = 10_000


def write_like_dior(root, count):
    rng, boxes = random.Random(0), 0
    labels, images, lists = (
        root / name
        for name in (
            "Annotations/Horizontal Bounding Boxes",
            "JPEGImages-trainval",
            "ImageSets/Main",
        )
    )
    for folder in (labels, images, lists):
        folder.mkdir(parents=True)
    for number in range(count):
        name, objects = f"{number:06}", []
        for _ in range(1 + int(rng.expovariate(1 / (BOXES_A_FILE - 0.5)))):
            x, y = rng.randrange(700), rng.randrange(700)
            sides = {
                "xmin": x,
                "ymin": y,
                "xmax": x + rng.randint(4, 99),
                "ymax": y + rng.randint(4, 99),
            }
            box = "".join(f"\n\t\t\t<{tag}>{value}</{tag}>" for tag, value in sides.items())
            objects.append(
                f"\t<object>\n\t\t<name>class {rng.randrange(CLASSES)}</name>\n"
                f"\t\t<pose>Unspecified</pose>\n\t\t<bndbox>{box}\n\t\t</bndbox>\n\t</object>\n"
            )
        boxes += len(objects)
        (labels / f"{name}.xml").write_text(
            f"<annotation>\n\t<filename>{name}.jpg</filename>\n\t<source>\n\t\t<database>DIOR"
            "</database>\n\t</source>\n\t<size>\n\t\t<width>800</width>\n\t\t<height>800</height>\n"
            f"\t\t<depth>3</depth>\n\t</size>\n\t<segmented>0</segmented>\n{''.join(objects)}</annotation>"
        )
        if number % IMAGES_AN_INODE == 0:
            Image.effect_noise((800, 800), 20).convert("RGB").save(first := images / f"{name}.jpg")
        else:
            os.link(first, images / f"{name}.jpg")
    for start, split in enumerate(("train", "val")):
        (lists / f"{split}.txt").write_text("".join(f"{n:06}\r\n" for n in range(start, count, 2)))
    return boxes


def test_scan(record, device, tmp_path):
    if device.type != "cpu":
        pytest.skip("it uses no GPU")
    results = []
    for factor in (1, 10):
        boxes = write_like_dior(root := tmp_path / "data", factor * FILES)
        start, before = time.perf_counter(), os.times().children_user
        found = json.loads(
            subprocess.check_output([sys.executable, "-m", "rsfast", "data", root, "--json"])
        )
        spent = time.perf_counter() - start, os.times().children_user - before
        results.append(Scan(factor * FILES, *spent, factor * SECONDS))
        assert (found["images"], found["boxes"] + len(found["problems"])) == (factor * FILES, boxes)
        shutil.rmtree(root)
    record(*results)
    # Not by the clock, since only the smaller folder may stay in the page cache.
    assert results[1].computing < 12 * results[0].computing
