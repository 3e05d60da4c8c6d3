import json

import pytest

from rsfast.data import open_dataset
from tests.data.helpers import (
    SCENES,
    coco_document,
    contents,
    put,
    splits,
    write_coco,
    write_yolo,
    yolo_text,
)

TWO = {"train": "01", "val": "02"}


def test_cocos_own_layout_with_other_ids_in_each_file(tmp_path):
    for split, stem in TWO.items():
        document = coco_document({"09": SCENES[stem]})
        if split == "val":
            document["categories"] = [{"id": "0", "name": "Car"}, {"id": 3, "name": "boat"}]
            document["images"][0]["id"] = "0"
        put(tmp_path / f"{split}2017/09.jpg")
        put(tmp_path / f"annotations/instances_{split}2017.json", json.dumps(document))
        put(
            tmp_path / f"annotations/captions_{split}2017.json", '{"images": [], "annotations": []}'
        )
    dataset = open_dataset(tmp_path)
    train, val = (part[0] for part in dataset.train_and_val())
    assert (dataset.names, train.labels.tolist(), val.labels.tolist()) == (
        ("boat", "car"),
        [0, 1],
        [1],
    )
    assert (train.image.parent.name, val.image.parent.name) == ("train2017", "val2017")
    [only] = open_dataset(tmp_path / "annotations/instances_val2017.json").samples
    assert only.image == val.image


def test_crowds_polygons_and_strays(tmp_path):
    document = coco_document()
    first, second, third, fourth = document["annotations"]
    first["iscrowd"], second["iscrowd"], fourth["image_id"] = 1, "0", 99
    third |= {"bbox": [], "segmentation": [[1, 2, 30, 4, 5, 60]]}
    write_coco(tmp_path, document=document)
    dataset = open_dataset(tmp_path)
    assert contents(dataset) == {"01": SCENES["01"][1:], "02": [("car", 1, 2, 30, 60)], "03": []}
    assert dataset.samples[0].ignored.tolist() == [[10, 20, 30, 40, 0]]
    assert "annotation 3: dropped a box of the unlisted image 99" in dataset.problems[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"category_id": 7', '"category_id": 8', r"line \d+, annotation 0: category_id 8"),
        ("    165,", "", r"annotation 1: a bbox must be"),
        ('"id": 7', '"id": 0', "two of its categories have the id 0"),
        ('"boat"', "null", "category 7 has no name"),
        ('"categories"', '"kinds"', "there is no 'categories'"),
        ('"annotations": [', '"annotations": ' + "[" * 10**5, "not sound JSON"),
    ],
    ids=range(6),
)
def test_cocos_errors(tmp_path, old, new, message):
    path = write_coco(tmp_path)
    put(path, path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=rf"labels\.json.*{message}"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("{kind}/{split}", None),
        ("{split}/{kind}", None),
        ("{split}", None),
        (
            "{kind}/{split}",
            "path: /another/machine\ntrain: images/train\nval: [images\\val]\ntest:",
        ),
        ("{kind}/{split}", "train: /content/set/images/train/\nval: /content/set/images/val"),
        ("{split}/{kind}", "train: ../train/images\nvalid: ../val/images\nnc: 2"),
        ("sub/{split}", "path: sub\ntrain: train\nval: val\ndownload: import sys; sys.exit()"),
        ("{kind}/{split}", "train: lists/a.txt\nval: lists/b.txt"),
    ],
)
def test_yolos_layouts(tmp_path, layout, settings):
    for (split, stem), name in zip(TWO.items(), "ab", strict=True):
        images, labels = (layout.format(kind=kind, split=split) for kind in ("images", "labels"))
        put(tmp_path / images / f"{stem}.jpg")
        put(tmp_path / labels / f"{stem}.txt", yolo_text(SCENES[stem]))
        if settings:
            put(tmp_path / f"lists/{name}.txt", f"./{images}/{stem}.jpg\n")
    if settings:
        put(tmp_path / "data.yaml", f"{settings}\nnames: [boat, car]\n")
    else:
        put(tmp_path / "obj.names", "boat\ncar\n")
    for data in (tmp_path, tmp_path / "data.yaml")[: 1 + bool(settings)]:
        dataset = open_dataset(data)
        assert (contents(dataset), dataset.problems) == ({s: SCENES[s] for s in TWO.values()}, [])
        assert splits(dataset) == {"train": ["01"], "val": ["02"], "trainval": ["01", "02"]}


def test_yolos_backgrounds_polygons_scores_and_bare_numbers(tmp_path):
    for stem in ("01", "02", "03"):
        put(tmp_path / f"images/{stem}.jpg")
    put(tmp_path / "labels/01.txt", "10 .1 .2 .3 .2 .2 .5\n2.0,0.5,0.5,1,1\n2 .5 .5 .5 .5 0.93")
    put(tmp_path / "labels/02.txt", "")
    dataset = open_dataset(tmp_path)
    rows = [("10", 20, 20, 60, 50), ("2", 0, 0, 200, 100), ("2", 50, 25, 150, 75)]
    assert (contents(dataset), dataset.problems) == ({"01": rows, "02": [], "03": []}, [])
    assert dataset.names == tuple(map(str, range(11)))


def test_yolos_names_stay_text(tmp_path):
    write_yolo(tmp_path, settings=True)
    put(tmp_path / "data.yaml", "train: images\nnames: {1: 007, 0: no}")
    assert open_dataset(tmp_path).names == ("no", "007")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels/01.txt", "0 .5 .5 .1 .1\n2 .5 .5 .1 .1", "line 2: class 2 is not one of 0 to 1"),
        ("labels/01.txt", "0 50 40 20 10", "line 1: 50 looks like pixels"),
        ("labels/01.txt", "0,0,1,0,1,0,1,0,1", "line 1: its commas"),
        ("labels/01.txt", "0 .5 .5 .1", "line 1: expected class"),
        ("labels/01.txt", "0 .5 nan .1 .1", "line 1: expected a number"),
        ("data.yaml", "train: images\nnames: [a, b\nval: x", "line 3: is not sound YAML"),
        ("data.yaml", "train: images\nnames: [a, b]\nnc: 3", "nc is not 2"),
        ("data.yaml", "train: elsewhere\nnames: [a, b]", "no images in its train"),
    ],
)
def test_yolos_errors(tmp_path, name, text, message):
    write_yolo(tmp_path, settings=True)
    put(tmp_path / name, text)
    with pytest.raises(ValueError, match=rf"{name}.*{message}"):
        open_dataset(tmp_path)
