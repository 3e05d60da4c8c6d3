import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from rsfast.data import open_dataset
from rsfast.data.conversion import convert
from rsfast.data.rasters import Raster
from tests.data.helpers import SCENES, contents, put, splits, voc_object, voc_text

CAR = ("car", 10, 20, 30, 40)


def one(root, text, **image):
    put(root / "01.jpg", **image)
    put(root / "01.xml", text)
    return open_dataset(root)


def test_dior_as_downloaded(tmp_path):
    turned = "".join(
        f"<x_{name}>{x}</x_{name}><y_{name}>{y}</y_{name}>"
        for name, x, y in [
            ("left_top", 5, 1),
            ("right_top", 9, 4),
            ("right_bottom", 6, 8),
            ("left_bottom", 2, 5),
        ]
    )
    oriented = voc_text([f"<object><name>car</name><robndbox>{turned}</robndbox></object>"])
    for (stem, rows), split in zip(SCENES.items(), ("train", "val", "test"), strict=True):
        put(tmp_path / f"JPEGImages-{'test' if split == 'test' else 'trainval'}/{stem}.jpg")
        put(tmp_path / f"Annotations/Horizontal Bounding Boxes/{stem}.xml", voc_text(rows))
        put(tmp_path / f"Annotations/Oriented Bounding Boxes/{stem}.xml", oriented)
        put(tmp_path / f"ImageSets/Main/{split}.txt", f"{stem}\r\n")
    dataset = open_dataset(tmp_path)
    assert (contents(dataset), dataset.problems) == (SCENES, [])
    assert splits(dataset) == {
        "train": ["01"],
        "val": ["02"],
        "test": ["03"],
        "trainval": ["01", "02"],
    }
    assert contents(tmp_path / "Annotations/Oriented Bounding Boxes")["02"] == [("car", 2, 1, 9, 8)]


def test_pascals_own_parts_masks_and_lists(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    rows = [voc_object(*CAR, part), voc_object("boat", 1, 2, 3, 4, "<difficult>1</difficult>")]
    put(tmp_path / "SegmentationClass/01.png")
    put(tmp_path / "ImageSets/Main/train.txt", "01")
    put(tmp_path / "ImageSets/Main/car_val.txt", "01  1")
    put(tmp_path / "ImageSets/Segmentation/val.txt", "01")
    dataset = one(tmp_path, '<?xml version="1.0"?>\n' + voc_text(rows))
    assert (contents(dataset), splits(dataset)) == ({"01": [CAR]}, {"train": ["01"]})
    assert dataset.samples[0].ignored.tolist() == [[1, 2, 3, 4, dataset.names.index("boat")]]


def test_names_are_unescaped_joined_across_spellings_and_sorted(tmp_path):
    names = ["Storage_Tank", "storage tank", "r&amp;d", " <![CDATA[a<b]]> "]
    dataset = one(tmp_path, voc_text([(name, i, 2, 30, 40) for i, name in enumerate(names)]))
    assert dataset.names == ("a<b", "r&d", "Storage_Tank")
    assert dataset.samples[0].labels.tolist() == [2, 2, 1, 0]


def test_the_declared_encoding_and_a_stale_or_a_needed_filename(tmp_path):
    text = voc_text([("été", 1, 2, 3, 4)], head="<filename>old.jpg</filename>")
    put(tmp_path / "02.xml", voc_text([CAR], head="<filename>C:\\x\\scene 03.png</filename>"))
    put(tmp_path / "scene 03.png")
    dataset = one(tmp_path, f'<?xml version="1.0" encoding="ISO-8859-1"?>{text}'.encode("latin-1"))
    assert contents(dataset) == {"01": [("été", 1, 2, 3, 4)], "03": [CAR]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (voc_text([CAR, CAR]).removesuffix("</annotation>\n"), "line 4: is not sound XML"),
        (voc_text([CAR, ("car", 1, 2, "x", 4)]), "line 3: expected a number.*'x'"),
        (voc_text([("car", 1, 2, "1,234", 4)]), "line 2: .*decimals or thousands"),
        (voc_text([CAR]).replace("ymax", "ymix"), "line 2: an object has no <ymax>"),
        (voc_text([CAR]).replace("car", ""), "line 2: an object has no <name>"),
        (voc_text([voc_object(*CAR, "<difficult>a bit</difficult>")]), "line 2: <difficult>"),
        ('\n\n<?xml version="1.0"?>' + voc_text(["<a>" * 10**5]), "line 4: .*limit of 256"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "01.jpg">]>' + voc_text([("&e;", 1, 2, 3, 4)]), "entity"),
    ],
    ids=range(8),
)
def test_errors_name_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"01\.xml, .*{message}"):
        one(tmp_path, text)


@pytest.mark.parametrize(
    ("declared", "box", "expected"),
    [
        ((0, 0), (10, 20, 30, 40), (10, 20, 30, 40)),
        ((100, 200), (10, 20, 30, 40), (10, 20, 30, 40)),
        ((100, 50), (150, 20, 190, 40), (150, 20, 190, 40)),  # the size is wrong
        ((400, 200), (300, 20, 380, 40), (150, 10, 190, 20)),  # the image was resized
        ((400, 200), (10, 20, 30, 40), None),
    ],
)
def test_a_size_that_is_not_the_images(tmp_path, declared, box, expected):
    text = voc_text([("car", *box)], declared)
    if expected is None:
        with pytest.raises(ValueError, match=r"400 x 200.*200 x 100.*either"):
            one(tmp_path, text)
    else:
        dataset = one(tmp_path, text)
        assert (contents(dataset), len(dataset.problems)) == ({"01": [("car", *expected)]}, 1)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("frame", ["upright", "stored"])
def test_labels_follow_the_pixels_of_a_turned_jpeg(tmp_path, orientation, frame):
    pixels, exif = np.zeros((96, 208, 3), np.uint8), Image.Exif()
    pixels[16:48, 8:72], exif[274] = 255, orientation
    (root := tmp_path / "in").mkdir()
    Image.fromarray(pixels).save(root / "01.jpg", exif=exif)
    upright = Raster(root / "01.jpg").picture()
    white = upright.point(lambda value: 255 * (value > 128)).getbbox()
    box, size = (white, upright.size) if frame == "upright" else ((8, 16, 72, 48), (208, 96))
    put(root / "01.xml", voc_text([("car", *box)], size))
    convert(open_dataset(root), "yolo", tmp_path / "out")
    assert contents(root) == contents(tmp_path / "out") == {"01": [("car", *white)]}
    assert np.array_equal(Image.open(next(tmp_path.glob("out/images/*/*"))), upright)


def test_real_dior_labels_against_element_tree(nwpu, tmp_path):
    shutil.copytree(
        nwpu.parent / "dior/Annotations", tmp_path / "Annotations", copy_function=shutil.copyfile
    )
    for path in tmp_path.glob("Annotations/*"):
        put(tmp_path / "JPEGImages" / f"{path.stem}.jpg", size=(800, 800))
    dataset = open_dataset(tmp_path)
    for sample in dataset.samples:
        tree = ElementTree.parse(tmp_path / "Annotations" / f"{sample.image.stem}.xml")
        rows = [
            (
                o.findtext("name"),
                *(
                    min(800, int(o.findtext(f"bndbox/{k}")))
                    for k in ("xmin", "ymin", "xmax", "ymax")
                ),
            )
            for o in tree.iter("object")
        ]
        expected = [row for row in dict.fromkeys(rows) if row[3] > row[1] and row[4] > row[2]]
        found = zip(sample.labels, sample.boxes.tolist(), strict=True)
        assert [(dataset.names[label], *box) for label, box in found] == expected
    files = [re.search(r"(\d+)\.xml, line", problem)[1] for problem in dataset.problems]
    assert files == ["00594", "04137", "05195", "07007"]


def test_real_trees(nwpu):
    assert [len(sample.boxes) for sample in open_dataset(nwpu.parent / "trees").samples] == [61]
