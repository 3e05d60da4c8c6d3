import random
from collections import Counter

import pytest
from PIL import Image

from rsfast.data import open_dataset

CLEAN = "(10,20),(30,40),1\n(5,6),(70,58),10\n"
BOXES = [[10, 20, 30, 40], [5, 6, 70, 58]]


def write(root, labels, suffixes=(".jpg", ".txt")):
    """`labels` maps each image's stem to its label file's content."""
    for folder in ("positive image set", "ground truth"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for stem, text in labels.items():
        Image.new("RGB", (80, 60)).save(root / "positive image set" / f"{stem}{suffixes[0]}")
        content = text if isinstance(text, bytes) else text.encode()
        (root / "ground truth" / f"{stem}{suffixes[1]}").write_bytes(content)
    return root


def stems(samples):
    return [sample.image.stem for sample in samples]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.replace(",", ",\t").replace("\n", " \n \n"),
        "( 10, 20),( 30, 40),1 (  5,  6),( 70, 58),10",
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("\n", ";;\n") + ";;;;\n",
        "(10.0,20.),(30,40),1.0(5,6),(70,58),10",
    ],
)
def test_label_files_as_people_save_them(tmp_path, text):
    dataset = open_dataset(write(tmp_path / "données aériennes", {"a b": text}, (".JPG", ".TXT")))
    (sample,) = dataset.samples
    assert (sample.boxes.tolist(), sample.labels.tolist(), dataset.problems) == (BOXES, [0, 9], [])


def test_random_spacing_never_changes_the_boxes(tmp_path):
    rng = random.Random(0)
    tokens = "( 10 , 20 ) , ( 30 , 40 ) , 1 \n ( 5 , 6 ) , ( 70 , 58 ) , 10".split(" ")  # noqa: SIM905
    texts = {
        str(i): "".join(t + rng.choice(["", " ", "\t", "  "]) for t in tokens) for i in range(40)
    }
    assert [s.boxes.tolist() for s in open_dataset(write(tmp_path, texts)).samples] == [BOXES] * 40


def test_each_bad_box_is_mended_or_dropped_alone_and_reported(tmp_path):
    lines = [
        "(30,40),(10,20),1",
        "(-5,6),(90,58),2",
        "(7,7),(7,30),3",
        "(10,20),(30,40),1",
        "(90,1),(99,9),4",
    ]
    dataset = open_dataset(write(tmp_path, {"a": "\n".join(lines)}))
    assert dataset.samples[0].boxes.tolist() == [[10, 20, 30, 40], [0, 6, 80, 58]]
    words = ["swapped", "clipped", "no area", "repeated", "no area"]
    for number, (problem, word) in enumerate(zip(dataset.problems, words, strict=True), start=1):
        assert f"a.txt, line {number}: " in problem
        assert word in problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "(1,2),(3,4),11", "line 3: class 11"),
        (CLEAN + "(1,2),(3,4),0", "line 3: class 0"),
        ("(1,5,2,5),(3,5,4,5),1", "line 1: expected"),
        ("(1,5;2,5);(3,5;4,5);1", "line 1: expected"),
        ("(1,2),(3,4),1,5", "line 1: expected"),
        ("(1,2),(3,4),1.5", "line 1: expected"),
        ("(1,2),(3,4),1 x", "line 1: expected.*'x'"),
        ("0 0.5 0.5 0.1 0.1", "line 1: expected"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_unreadable_labels_name_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"a\.txt.*{message}"):
        open_dataset(write(tmp_path, {"a": text}))


def test_stray_files(tmp_path):
    write(tmp_path, {"a": CLEAN, "b": CLEAN, "c": CLEAN})
    (tmp_path / "ground truth" / "b.txt").unlink()
    (tmp_path / "positive image set" / "c.jpg").unlink()
    (tmp_path / "ground truth" / "._a.txt").write_bytes(b"\0\5\x16\7")
    (tmp_path / "positive image set" / "._a.jpg").write_bytes(b"\0\5\x16\7")
    dataset = open_dataset(tmp_path)
    assert stems(dataset.samples) == ["a"]
    assert [p.rpartition("has no ")[2] for p in dataset.problems] == ["image", "label file"]


def test_backgrounds_share_names_but_not_labels_and_join_the_training(tmp_path):
    write(tmp_path, {"001": CLEAN, "002": CLEAN})
    (tmp_path / "negative image set").mkdir()
    Image.new("RGB", (80, 60)).save(tmp_path / "negative image set" / "001.jpg")
    (tmp_path / "train.txt").write_text("001\n")
    train, val = open_dataset(tmp_path).train_and_val()
    assert ([len(s.boxes) for s in train], stems(val)) == ([2, 0], ["002"])
    (tmp_path / "val.txt").write_text("002\nnegative image set\\001.jpg\n")
    assert [[len(s.boxes) for s in part] for part in open_dataset(tmp_path).train_and_val()] == [
        [2],
        [2, 0],
    ]


def test_split_lists(tmp_path):
    write(tmp_path, dict.fromkeys(["a", "b.1", "c", "d"], CLEAN))
    (tmp_path / "Train.TXT").write_bytes(b"\xef\xbb\xbfa\r\n\r\nb.1\r\n")
    (tmp_path / "val.txt").write_text("./positive image set/c.jpg\n")
    dataset = open_dataset(tmp_path)
    assert [stems(dataset.split(n)) for n in ("train", "val", None)] == [["a", "b.1"], ["c"], ["c"]]
    assert len(dataset.split("all")) == 4
    with pytest.raises(ValueError, match="no split 'test'"):
        dataset.split("test")
    (tmp_path / "val.txt").write_text("a\n")
    assert "in the train list too" in open_dataset(tmp_path).problems[0]
    (tmp_path / "val.txt").write_text("c\nz\n")
    assert "val.txt, line 2: there is no labelled image 'z'" in open_dataset(tmp_path).problems[0]


def test_without_lists_training_holds_out_a_fifth_and_validation_takes_all(scenes):
    dataset = open_dataset(scenes)
    train, val = dataset.train_and_val()
    assert (len(train), len(val), len({*train, *val})) == (16, 4, 20)
    assert stems(val) == stems(open_dataset(scenes).split("val"))
    assert dataset.split() == dataset.samples


def test_real_data(nwpu):
    dataset = open_dataset(nwpu)
    assert [len(part) for part in dataset.train_and_val()] == [450, 100]
    counts = Counter(label for sample in dataset.samples for label in sample.labels.tolist())
    dropped = sum("dropped" in problem for problem in dataset.problems)
    assert (len(counts), counts.total() + dropped) == (10, 3246)
