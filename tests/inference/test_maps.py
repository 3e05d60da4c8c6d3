"""The files that detections are written to, and their places on the map."""

import csv
import json
import math

import numpy as np
import pyogrio
import pytest
import shapely
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine

from rsfast.data import open_dataset
from rsfast.inference import predict_files
from tests.data.helpers import write_raster
from tests.inference.helpers import Colours, painted

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

BOXES = [(150, 20, 210, 50), (5, 200, 30, 240)]
PIXELS, RADIUS = painted(BOXES, (300, 250)), 6378137


def mercator(x, y):
    return math.degrees(x / RADIUS), math.degrees(math.atan(math.sinh(y / RADIUS)))


def degrees(x, y):
    return x, y


PLACES = {
    "north-up": ("EPSG:3857", Affine(2, 0, 1e6, 0, -2, 6e6), mercator),
    "south-up": ("EPSG:3857", Affine(2, 0, -1e6, 0, 2, -3e6), mercator),
    "rotated": ("EPSG:3857", Affine(1.7, 0.5, 1e6, 1, -0.9, 6e6), mercator),
    "oblong pixels": ("EPSG:3857", Affine(1, 0, 1e6, 0, -5, 6e6), mercator),
    "lon/lat": ("EPSG:4326", Affine(1e-5, 0, 120.5, 0, -1e-5, -33.1), degrees),
    "east of 180": ("EPSG:4326", Affine(1e-5, 0, 250, 0, -1e-5, 40), lambda x, y: (x - 360, y)),
    "control points": ("EPSG:3857", Affine(1.7, 0.5, 1e6, 1, -0.9, 6e6), mercator),
}


def predict(sources, *outs, detector=None, **options):
    return list(predict_files(detector or Colours(), sources, outs, **options))


def corners_of(box, transform):
    return [transform @ (box[i], box[j]) for i, j in ((0, 1), (2, 1), (2, 3), (0, 3))]


@pytest.mark.parametrize("name", PLACES)
def test_boxes_land_where_the_pixels_are_and_come_back_as_labels(tmp_path, name):
    crs, transform, to_lonlat = PLACES[name]
    place = {"crs": crs, "transform": transform}
    if name == "control points":
        pairs = [(x, y) for x in (0, 300) for y in (0, 250)]
        place |= {
            "transform": None,
            "gcps": [GroundControlPoint(y, x, *transform @ (x, y)) for x, y in pairs],
        }
    outs = [tmp_path / f"a.{suffix}" for suffix in ("geojson", "gpkg", "csv")]
    predict(write_raster(tmp_path / "a.tif", PIXELS, **place), *outs)
    document, (facts, _, shapes, columns) = (
        json.loads(outs[0].read_text()),
        pyogrio.raw.read(outs[1]),
    )
    assert (set(document), facts["crs"], columns[1].tolist()) == (
        {"type", "features"},
        crs,
        ["thing"] * 2,
    )
    rows = csv.DictReader(outs[2].read_text().splitlines())
    for box, feature, shape, row in zip(BOXES, document["features"], shapes, rows, strict=True):
        corners = corners_of(box, transform)
        polygon = shapely.geometry.shape(feature["geometry"])
        assert polygon.exterior.is_ccw
        assert (
            polygon.hausdorff_distance(shapely.Polygon([to_lonlat(*xy) for xy in corners])) < 2e-8
        )
        assert shapely.from_wkb(shape).hausdorff_distance(shapely.Polygon(corners)) < 1e-6
        assert [float(row[key]) for key in ("lon", "lat")] == pytest.approx(
            polygon.centroid.coords[0], abs=1e-7
        )
        assert tuple(feature["properties"][key] for key in ("x1", "y1", "x2", "y2")) == box
    for labels in outs[:2]:
        np.testing.assert_allclose(open_dataset(labels).samples[0].boxes, BOXES, atol=0.01)


def test_a_box_across_the_180th_meridian_is_cut_in_two(tmp_path):
    transform = Affine(2, 0, math.pi * RADIUS - 360, 0, -2, -2e6)
    predict(
        write_raster(tmp_path / "a.tif", PIXELS, crs="EPSG:3857", transform=transform),
        tmp_path / "a.geojson",
    )
    geometry = json.loads((tmp_path / "a.geojson").read_text())["features"][0]["geometry"]
    spans = sorted(part.bounds[::2] for part in shapely.geometry.shape(geometry).geoms)
    half = mercator(60, 0)[0]
    np.testing.assert_allclose(spans, [(-180, half - 180), (180 - half, 180)], rtol=0, atol=2e-8)


def test_a_world_file_places_a_picture_and_without_a_crs_geojson_is_refused(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n101\n499\n")
    [outcome] = predict(path, tmp_path / "a.geojson")
    assert ("no CRS" in outcome.error, (tmp_path / "a.geojson").exists()) == (True, False)
    predict(path, tmp_path / "a.gpkg")
    assert shapely.from_wkb(pyogrio.raw.read(tmp_path / "a.gpkg")[2][0]).bounds == (
        400,
        400,
        520,
        460,
    )


def test_a_blank_scene_gives_valid_empty_files(tmp_path):
    path = write_raster(tmp_path / "in/a.tif", np.zeros((300, 300), np.uint16), nodata=0)
    predict(path, tmp_path, formats=["geojson", "gpkg", "coco", "csv", "picture"])
    assert json.loads((tmp_path / "a.geojson").read_text())["features"] == []
    assert pyogrio.read_info(tmp_path / "a.gpkg")["features"] == 0
    assert json.loads((tmp_path / "a.json").read_text())["annotations"] == []
    assert (tmp_path / "a.csv").read_text().split() == ["image,class,score,x1,y1,x2,y2,lon,lat"]
    assert Image.open(tmp_path / "a.tif").size == (300, 300)


def test_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ('=HYPERLINK("x")', 'é, "b"\nc')
    predict(
        write_raster(tmp_path / "@a.tif", PIXELS).name,
        "o.csv",
        "o.geojson",
        "o.json",
        detector=Colours(names=names),
    )
    with open("o.csv", encoding="utf-8", newline="") as file:
        assert [row[:2] for row in csv.reader(file)][1:] == [
            ["'@a.tif", names[1]],
            ["'@a.tif", f"'{names[0]}"],
        ]
    features = json.loads((tmp_path / "o.geojson").read_text())["features"]
    assert tuple(feature["properties"]["class"] for feature in features) == names[::-1]
    assert open_dataset(tmp_path / "o.json").samples[0].boxes.tolist() == list(map(list, BOXES))


def test_a_geopackage_keeps_its_other_layers_and_has_one_for_each_crs(tmp_path):
    roads = shapely.to_wkb([shapely.LineString([(0, 0), (1, 1)])])
    pyogrio.raw.write(
        out := tmp_path / "o.gpkg",
        roads,
        [],
        [],
        layer="roads",
        geometry_type="LineString",
        crs="EPSG:4326",
    )
    for name, crs in zip("abc", (32633, 32634, 32633), strict=True):
        write_raster(tmp_path / f"in/{name}.tif", PIXELS, crs=f"EPSG:{crs}")
    for _ in range(2):
        predict(tmp_path / "in", out)
    counts = {
        name: pyogrio.read_info(out, layer=name)["features"] for name, _ in pyogrio.list_layers(out)
    }
    assert counts == {"roads": 1, "detections": 4, "detections_2": 2}


def test_a_pattern_keeps_folders_apart_and_goes_on_past_bad_files(tmp_path):
    for name in ("x/a.tif", "y/a.tif", "y/a.tiff", "y/b.tif", "y/c.tif"):
        write_raster(tmp_path / "in" / name, PIXELS, compress="deflate")
    (tmp_path / "in/y/b.tif").write_bytes(b"")
    content = (path := tmp_path / "in/y/c.tif").read_bytes()
    path.write_bytes(content[:900] + bytes(len(content) - 900))  # it opens, and fails in its pixels
    outcomes = predict(f"{tmp_path}/in/**/*", tmp_path / "out")
    assert [o.image.name in o.error for o in outcomes if o.error] == [True, True]
    assert sorted(
        str(p.relative_to(tmp_path / "out")) for p in (tmp_path / "out").rglob("*.*")
    ) == [*("x/a.geojson", "x/a.tif", "y/a.tif", "y/a.tif.geojson", "y/a.tiff", "y/a.tiff.geojson")]


def test_results_replace_neither_images_nor_their_labels(tmp_path):
    path = write_raster(tmp_path / "a.tif", PIXELS)
    (tmp_path / "a.geojson").write_text("mine")
    for out, formats, message in [
        (path, [], "would replace"),
        (tmp_path, ["geojson"], "labels"),
        (tmp_path / "a.shp", [], "must be a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            predict(path, out, formats=formats)
    assert (tmp_path / "a.geojson").read_text() == "mine"
