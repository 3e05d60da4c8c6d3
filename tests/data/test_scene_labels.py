"""Labels from GeoJSON and GeoPackage layers, and the crops that training takes of scenes."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio.warp
import torch
from rasterio.transform import Affine

from rsfast.bands import RGB
from rsfast.data import Sample, open_dataset
from rsfast.data.crops import Cells, framing_for
from rsfast.data.pool import ImagePool
from rsfast.data.windows import Window
from rsfast.framing import Framing
from tests.data.helpers import UTM, write_raster
from tests.inference.helpers import painted

GROUND = np.zeros((80, 100, 3), np.uint8)


def feature(box, properties, crs="OGC:CRS84"):
    ring = [
        UTM["transform"] @ (box[i], box[j]) for i, j in ((0, 1), (2, 1), (2, 3), (0, 3), (0, 1))
    ]
    points = list(
        zip(*rasterio.warp.transform(UTM["crs"], crs, *zip(*ring, strict=True)), strict=True)
    )
    return {
        "type": "Feature",
        "properties": properties,
        "geometry": {"type": "Polygon", "coordinates": [points]},
    }


def write_layer(path, features, **more):
    path.write_text(
        json.dumps({"type": "FeatureCollection", "features": features, **more}), "utf-8-sig"
    )


def rows_of(dataset):
    return {
        s.image.name: [
            (dataset.names[c], *box)
            for c, box in zip(s.labels, s.boxes.round(3).tolist(), strict=True)
        ]
        for s in dataset.samples
    }


@pytest.mark.parametrize(
    ("crs", "named"),
    [
        ("OGC:CRS84", None),
        ("OGC:CRS84", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:4326", "EPSG:4326"),
        ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857"),
        (UTM["crs"], None),
    ],
)
def test_every_way_to_give_the_crs(tmp_path, crs, named):
    write_raster(tmp_path / "a.tif", GROUND)
    features = [feature((5, 6, 20, 30), {"name": "Anna", "Class": "Öl"}, crs), {"geometry": None}]
    write_layer(tmp_path / "a.geojson", features, crs=named and {"properties": {"name": named}})
    for data in (tmp_path, tmp_path / "a.tif", tmp_path / "a.geojson"):
        assert rows_of(open_dataset(data)) == {"a.tif": [("Öl", 5, 6, 20, 30)]}


def test_shared_layers_are_dealt_out_by_place(tmp_path):
    for name, shift in {"a": 0, "b": 100, "c": 200, "far": 9000}.items():
        write_raster(
            tmp_path / f"{name}.tif",
            GROUND,
            transform=UTM["transform"] @ Affine.translation(shift, 0),
        )
    write_layer(
        tmp_path / "cars.geojson", [feature(b, {}) for b in [(80, 5, 102, 15), (210, 60, 220, 70)]]
    )
    write_layer(tmp_path / "ships.geojson", [feature((1, 2, 30, 40), None)])
    dataset = open_dataset(tmp_path)
    assert rows_of(dataset) == {
        "a.tif": [("cars", 80, 5, 100, 15), ("ships", 1, 2, 30, 40)],
        "b.tif": [],
        "c.tif": [("cars", 10, 60, 20, 70)],
    }
    assert dataset.samples[1].ignored.round(3).tolist() == [[0, 5, 2, 15, 0]]
    assert any("far.tif" in problem for problem in dataset.problems)
    write_layer(tmp_path / "cars.geojson", [feature((8, 5, 12, 15), {"class": 3.0})])
    with pytest.raises(ValueError, match=r"ships\.geojson \(ships\) has no class field"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (
            [feature((1, 1, 9, 9), {"class": "a"}), feature((2, 2, 8, 8), {})],
            "no class for feature 2",
        ),
        ([feature((500, 1, 509, 9), {})], "no polygon that lies in a.tif"),
        ([{"geometry": {"type": "Point", "coordinates": [13, 45]}}], "only points"),
        ([{"geometry": {"type": "Polygon", "coordinates": [[[1, 2]]]}}], "faulty feature 1"),
        (None, "not a layer of polygons"),
    ],
)
def test_a_bad_layer_is_named_with_its_cause(tmp_path, features, message):
    write_raster(tmp_path / "a.tif", GROUND)
    write_layer(tmp_path / "a.geojson", features)
    with pytest.raises(ValueError, match=rf"a\.geojson.*{message}"):
        open_dataset(tmp_path)


def sample_of(size, boxes=((0, 0, 40, 40),), path="unused"):
    boxes = np.array(boxes, float)
    return Sample(Path(path), boxes, np.arange(len(boxes)), window=Window(0, 0, *size))


@pytest.mark.parametrize(
    ("sides", "scale", "expected"),
    [
        ([800, 1000, 1280], None, (0.635, 2000)),
        ([800] * 99 + [4000], None, (0.8, 1600)),
        ([800, 1000, 4000], None, (1, 0)),
        ([800, 4000, 4000], "fit", (0.274, 8000)),
        ([800], "0.5", (0.5, 0)),
    ],
)
def test_which_images_are_scenes(sides, scale, expected):
    samples = [sample_of((side, side)) for side in sides]
    assert framing_for(samples, 640, scale, on_map=False) == Framing(640, *expected)


def test_crops_show_their_boxes_at_the_scenes_own_resolution(tmp_path):
    boxes = [(x, y, x + 14, y + 9) for x in range(20, 400, 37) for y in range(10, 150, 31)]
    path = write_raster(tmp_path / "a.tif", painted(boxes, (1500, 700)))
    pool = ImagePool(
        [sample_of((1500, 700), boxes, path)], Framing(64, 1, 0), 99, torch.device("cpu"), 0, RGB
    )
    epochs, seen = [pool.draw(np.random.default_rng(seed)) for seed in (0, 0, 1, 2, 3)], set()
    assert epochs[0] == epochs[1] != epochs[2]
    assert {len(items) for items in epochs} == {2 * 7 * 3}
    for sources in pool.load(epochs[1:]):
        for source in sources:
            pixels = pool.pixels[source.slot].view(64, 64, 4).int()
            for label, x1, y1, x2, y2 in source.rows.astype(int):
                assert (pixels[y1:y2, x1:x2, 1] == label + 1).all()
                assert (pixels[..., 1] == label + 1).sum() == (x2 - x1) * (y2 - y1)
                seen.add(label)
    assert len(seen) == len(boxes)


def test_background_crops_come_from_all_over():
    cells, rng = Cells(sample_of((640, 64), [(200, 9, 210, 20)]), 64), np.random.default_rng(0)
    middles = {(crop.window.left + 32) // 64 for _ in range(200) for crop in cells.draw(rng)}
    assert (len(cells), middles) == (2, set(range(10)))
