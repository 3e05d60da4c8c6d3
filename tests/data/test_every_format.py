"""What holds whatever the labels' format."""

import json
import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from rsfast.data import open_dataset, scan_dataset
from rsfast.data.formats import collection, folder, headers, text
from tests.data.helpers import SCENES, SIZE, WRITERS, contents, put, splits, write_dota, write_voc

every_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
LABEL_SUFFIXES = (".txt", ".xml", ".json", ".yaml")


def label_files(root):
    return [path for path in sorted(root.rglob("*")) if path.suffix in LABEL_SUFFIXES]


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize("name", WRITERS)
def test_it_is_recognised_and_read(tmp_path, name):
    WRITERS[name](tmp_path / "download" / "inner")
    dataset = open_dataset(tmp_path)
    assert (dataset.format, contents(dataset), dataset.problems) == (name.split(",")[0], SCENES, [])


@every_format
def test_files_as_windows_and_macos_leave_them(tmp_path, write):
    write(root := tmp_path / "données aériennes")
    for path in label_files(root):
        saved = "\n" + path.read_text().replace("\n", " \r\n\r\n")
        saved = saved.replace(" ", "\t") if path.suffix == ".txt" else saved
        put(path, "\ufeff" + saved)
    for path in [path for path in root.rglob("*") if path.is_file()]:
        put(path.with_name(f"._{path.name}"), b"\0\5\x16\7")
        put(root / "__MACOSX" / path.name, b"\0\5\x16\7")
        path.rename(path.with_suffix(path.suffix.upper()))
    dataset = open_dataset(root)
    assert (contents(dataset), dataset.problems) == (SCENES, [])


@pytest.mark.parametrize("name", ["voc", "dota", "vedai", "yolo"])
@pytest.mark.parametrize("separator", [" ", ";", "\t"])
def test_decimal_commas(tmp_path, name, separator):
    scenes = {"01": [("car", 10.5, 20.25, 30.5, 40.75)]}
    WRITERS[name](tmp_path, {"01": [("car", 10, 20, 30, 40)]} if name == "vedai" else scenes)
    expected = contents(tmp_path)
    for path in label_files(tmp_path):
        put(path, path.read_text().replace(".", ",").replace(" ", separator))
    assert contents(tmp_path) == expected


@every_format
def test_a_bad_box_is_mended_or_dropped_alone_and_reported_by_its_line(tmp_path, write):
    boxes = [
        (10, 20, 30, 40),
        (190, -4, 230, 40),
        (7, 7, 7, 30),
        (10, 20, 30, 40),
        (90, 80, 70, 60),
    ]
    write(tmp_path, {"01": [("car", *box) for box in boxes]})
    dataset = open_dataset(tmp_path)
    kept = [(10, 20, 30, 40), (190, 0, 200, 40), (70, 60, 90, 80)]
    assert contents(dataset) == {"01": [("car", *box) for box in kept]}
    # A quadrilateral's corners have no order.
    words = ["clipped", "no area", "repeated", "swapped"][: 4 - (dataset.format in "dota vedai")]
    lines = []
    for problem, word in zip(dataset.problems, words, strict=True):
        path, line = re.fullmatch(rf"(.*?), line (\d+).*: .*{word}.*", problem).groups()
        assert os.path.isfile(path)
        lines.append(int(line))
    assert lines == sorted(set(lines))


@every_format
def test_random_boxes_come_back(tmp_path, write):
    rng = random.Random(0)

    def row():
        (x1, x2), (y1, y2) = (sorted(rng.sample(range(side + 1), 2)) for side in SIZE)
        return rng.choice(["boat", "car"]), x1, y1, x2, y2

    scenes = {f"{i:02}": [row() for _ in range(rng.randint(1, 9))] for i in range(1, 25)}
    write(tmp_path, scenes)
    assert contents(tmp_path) == scenes


@every_format
def test_random_damage_gives_sound_boxes_or_an_error_that_names_the_place(tmp_path, write):
    write(tmp_path)
    rng, files, outcomes = random.Random(0), label_files(tmp_path), set()
    pieces = [*'",;<>[]{}:-.#&*', "\n", " ", "\0", "nan", "1e999", "9" * 30, "null", "é", "\udcff"]
    for _ in range(150):
        clean = (path := rng.choice(files)).read_text()
        start = rng.randrange(len(clean))
        damaged = clean[:start] + rng.choice(pieces) + clean[start + rng.choice([0, 1, 3, 40]) :]
        path.write_bytes(damaged.encode(errors="surrogateescape"))
        try:
            boxes = np.concatenate([sample.boxes for sample in open_dataset(tmp_path).samples])
            outcome = (
                (boxes[:, 2:] > boxes[:, :2]) & (boxes[:, :2] >= 0) & (boxes[:, 2:] <= SIZE)
            ).all()
            outcomes.add("read" if outcome else damaged)
        except ValueError as error:
            outcomes.add("refused" if str(tmp_path) in str(error) else repr(error))
        path.write_text(clean)
    assert outcomes == {"read", "refused"}


@every_format
@pytest.mark.parametrize("fewest", [1, 99], ids=["read ahead", "in turn"])
def test_a_truncated_image_is_named_and_left_out(tmp_path, write, monkeypatch, fewest):
    monkeypatch.setattr(headers, "FEWEST_IMAGES", fewest)
    write(tmp_path)
    path = next(p for p in sorted(tmp_path.rglob("*02*")) if p.suffix not in LABEL_SUFFIXES)
    put(path, path.read_bytes()[:-40])
    dataset = open_dataset(tmp_path)
    assert list(contents(dataset)) == ["01", "03"]
    assert [path.name in problem for problem in dataset.problems] == [True]


@every_format
@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_conversion_keeps_every_box_and_leaves_the_data_alone(run, tmp_path, write, to):
    write(tmp_path / "in")
    before = snapshot(tmp_path / "in")
    status, out, _ = run("data", "in", "--to", to, "--out", "out", "--sheet", "s.png", "--json")
    summary = json.loads(out)
    assert (status, summary["images"], summary["boxes"], summary["problems"]) == (0, 3, 4, [])
    assert (summary["classes"]["boat"], summary["class_images"]["car"]) == (2, 2)
    assert summary["sizes"] == {"small": 2, "medium": 1, "large": 1}
    converted = open_dataset(tmp_path / "out")
    assert (converted.format, contents(converted), converted.problems) == (to, SCENES, [])
    assert Image.open("s.png").width > 1000
    assert snapshot(tmp_path / "in") == before


def test_results_never_replace_data_nor_become_part_of_it(run, tmp_path):
    write_voc(tmp_path / "in")
    before = snapshot(tmp_path / "in")
    for options in (
        ("--to", "yolo", "--out", "in"),
        ("--to", "yolo", "--out", "in/Annotations"),
        ("--to", "voc", "--out", "out"),
        ("--sheet", "in/JPEGImages/01.jpg"),
    ):
        assert run("data", "in", *options)[0] == 1
    assert "part of the data" in run("train", "in", "--imgsz", 64, "--out", "in/Annotations")[2]
    assert snapshot(tmp_path / "in") == before
    assert run("data", "in", "--to", "yolo", "--out", "in/yolo")[0] == 0
    assert [open_dataset(path).format for path in ("in", "in/yolo")] == ["voc", "yolo"]


def test_converted_data_opens_in_the_formats_own_tools(run, tmp_path, ultralytics):
    write_voc(tmp_path / "in")
    put(tmp_path / "in/ImageSets/Main/val.txt", "01\n")
    for to in ("coco", "yolo"):
        run("data", "in", "--to", to, "--out", to)
    coco = pytest.importorskip("pycocotools.coco").COCO("coco/annotations/instances_val.json")
    assert [a["bbox"] for a in coco.anns.values()] == [[10, 20, 20, 20], [5, 6, 165, 52]]
    assert (tmp_path / "coco/images/val" / coco.imgs[1]["file_name"]).exists()
    data = ultralytics.data.utils.check_det_dataset(str(tmp_path / "yolo/data.yaml"))
    [labels] = ultralytics.data.YOLODataset(data["val"], data=data).labels
    assert data["names"] == {0: "boat", 1: "car"}
    np.testing.assert_allclose(labels["bboxes"][0], [0.1, 0.3, 0.1, 0.2])


def test_the_command_lists_every_error_and_training_refuses_them(run, tmp_path):
    write_dota(tmp_path / "in")
    put(
        tmp_path / "in/labelTxt/01.txt",
        "1 2 3\n1 1 9 1 9 9 1 9 \x1b[2Jcar 0\n1 2 x 4 5 6 7 8 car\n",
    )
    status, out, err = run("data", "in")
    assert (status, err.count("\n"), "\x1b" in out) == (1, 1, False)
    assert re.findall(r"01\.txt, line (\d)", out) == ["1", "3"]
    assert re.search(r"01\.txt, line 1: .* lists 1 more", run("train", "in")[2])


def test_the_same_names_in_the_folders_of_each_split(tmp_path):
    write_dota(tmp_path / "train", {"01": SCENES["01"], "02": SCENES["02"]})
    write_dota(tmp_path / "valid", {"01": SCENES["03"], "02": SCENES["03"]})
    (tmp_path / "valid/images/02.png").unlink()
    for name in "ab":
        put(tmp_path / f"test/images/{name}.png")
    dataset = open_dataset(tmp_path)
    assert [[len(s.boxes) for s in part] for part in dataset.train_and_val()] == [[2, 1], [1]]
    assert "valid/labelTxt/02.txt: left out" in dataset.problems[0]
    assert "left out 2 images" in dataset.problems[1]


def test_training_never_validates_on_its_own_images_nor_on_the_test_split(tmp_path):
    write_voc(tmp_path, {f"{i:02}": SCENES["01"] for i in range(1, 13)})
    put(tmp_path / "trainval.txt", "\n".join(map(str, range(1, 11))))  # without the leading zeros
    put(tmp_path / "test.txt", "11.jpg\n12.jpg")
    dataset = open_dataset(tmp_path)
    assert [len(part) for part in dataset.train_and_val()] == [8, 2]
    assert set(dataset.split("test")).isdisjoint(dataset.split("val"))
    assert [len(part) for part in dataset.train_and_val("trainval", "test")] == [10, 2]
    put(tmp_path / "val.txt", "01\n02\n03")
    train, val = open_dataset(tmp_path).train_and_val("trainval")
    assert (len(train), len(val), len({*train, *val})) == (8, 2, 10)


def test_two_formats_or_two_versions_in_one_folder(tmp_path):
    write_voc(tmp_path)
    put(tmp_path / "labels/01.txt", "0 0.5 0.5 1 1")
    assert contents(tmp_path) == SCENES
    assert contents(tmp_path, format="yolo")["01"] == [("0", 0, 0, *SIZE)]
    put(tmp_path / "Annotations-v2/01.xml", (tmp_path / "Annotations/02.xml").read_text())
    with pytest.raises(ValueError, match=r"other labels for 01.jpg. Name the label folder"):
        open_dataset(tmp_path)
    assert contents(tmp_path / "Annotations-v2") == {"01": SCENES["02"]}


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_voc(tmp_path / "store")
    (tmp_path / "in").mkdir()
    for name in ("Annotations", "JPEGImages"):
        (tmp_path / "in" / name).symlink_to(tmp_path / "store" / name)
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert contents(tmp_path / "in") == SCENES


def test_an_unknown_folder_is_told_what_was_looked_for(tmp_path):
    put(tmp_path / "a.jpg")
    put(tmp_path / "notes.txt", "nothing")
    put(tmp_path / "a.xml", "<metadata/>")
    with pytest.raises(ValueError, match=r"NWPU.*VEDAI.*VOC.*COCO.*DOTA.*YOLO"):
        open_dataset(tmp_path)


@every_format
@pytest.mark.parametrize(
    ("module", "limit"),
    [(collection, "MOST_BOXES"), (collection, "MOST_CLASSES"), (folder, "MOST_FILES")],
)
def test_limits(tmp_path, monkeypatch, write, module, limit):
    write(tmp_path)
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(ValueError, match="limit of 1 "):
        open_dataset(tmp_path)


def test_a_huge_label_file_is_refused_unread(tmp_path):
    write_dota(tmp_path)
    os.truncate(tmp_path / "labelTxt/02.txt", text.LARGEST_FILE + 1)
    assert "02.txt: is larger than the limit of 64 MB" in scan_dataset(tmp_path).errors[0]


def test_split_lists_with_paths_and_other_accents(tmp_path):
    write_voc(tmp_path, {"e\u0301 01": SCENES["01"], "02": SCENES["02"]})
    put(tmp_path / "train.txt", "C:\\old\\JPEGImages\\\u00e9 01.JPG\r\n")
    assert splits(open_dataset(tmp_path)) == {"train": ["01"]}


def test_the_command_does_not_wait_for_torch(tmp_path):
    write_voc(tmp_path)
    code = "import sys; sys.modules['torch'] = None; from rsfast.cli import main; main()"
    assert "Boxes: 4" in subprocess.check_output(
        [sys.executable, "-c", code, "data", tmp_path], text=True
    )
