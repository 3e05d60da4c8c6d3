import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from rsfast.bands import BAND_SETS, INFRARED
from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.data.conversion import convert
from rsfast.data.pool import ImagePool
from rsfast.framing import Framing
from tests.data.helpers import SCENES, contents, pixels_of, put, splits, write_dota, write_vedai

CPU = torch.device("cpu")


def test_vedais_folds_and_scenes_without_vehicles(tmp_path):
    write_vedai(tmp_path)
    put(tmp_path / "Vehicules/00000004_co.png")
    for name, text in {
        "01": "1 2",
        "01test": "00000003 00000004",
        "02": "3",
        "02test": "1",
    }.items():
        put(tmp_path / f"Annotations/fold{name}.txt", text.replace(" ", "\n"))
    dataset = open_dataset(tmp_path)
    found = splits(dataset)
    assert (found["train"], found["val"], found["fold02test"]) == (
        ["01", "02"],
        ["03", "04"],
        ["01"],
    )
    assert (contents(dataset), dataset.problems) == (SCENES | {"04": []}, [])


def test_vedais_bands(tmp_path):
    write_vedai(tmp_path)
    (tmp_path / "Vehicules/00000002_ir.png").unlink()
    assert list(contents(tmp_path)) == ["01", "02", "03"]
    for name, depth in (("ir", 1), ("rgb+ir", 4)):
        dataset = open_dataset(tmp_path, bands=BAND_SETS[name])
        assert list(contents(dataset)) == ["01", "03"]
        assert "00000002" in dataset.problems[0]
        images, _ = next(
            TrainingBatches(dataset.samples, 64, 2, 0, CPU, bands=dataset.bands).epoch(1)
        )
        assert images.shape == (2, depth, 64, 64)
    for path in tmp_path.rglob("*_co.png"):
        path.unlink()
    assert open_dataset(tmp_path).bands == INFRARED


def test_vedai_in_two_resolutions(tmp_path):
    for side in (512, 1024):
        put(tmp_path / f"Vehicules{side}/00000001_co.png", size=(side, side))
        line = f"00000001 1 1 0 1 {side} {side} 1 2 2 9 9 7 1 0"
        put(tmp_path / f"Annotations{side}/annotation{side}.txt", line)
    with pytest.raises(ValueError, match=r"two resolutions. Name .*annotation1024"):
        open_dataset(tmp_path)
    for side in (512, 1024):
        assert contents(tmp_path / f"Annotations{side}") == {"01": [("other", 1, 2, side, 9)]}
    shutil.rmtree(tmp_path / "Vehicules1024")
    with pytest.raises(ValueError, match="is for 1024 px images"):
        open_dataset(tmp_path / "Annotations1024")
    put(tmp_path / "Annotations512/annotation512.txt", "\n" + line.replace(" 7 ", " 3 "))
    with pytest.raises(ValueError, match="line 2: class 3 is not one of"):
        open_dataset(tmp_path / "Annotations512")


def test_real_vedai(nwpu, tmp_path):
    source = nwpu.parent / "vedai"
    both = open_dataset(source, bands=BAND_SETS["rgb+ir"])
    convert(both, "coco", tmp_path / "out")
    colours, infrared = (pixels_of(source / f"Vehicules512/00000000_{k}.png") for k in ("co", "ir"))
    for sample in (*both.samples, *open_dataset(tmp_path / "out").samples):
        pixels = pixels_of(sample.image, both.bands)
        assert np.array_equal(pixels, np.dstack([colours, infrared[..., 0]]))
        assert sample.boxes.tolist() == [[277, 498, 304, 511]]

    table = np.loadtxt(source / "annotation512.txt")
    for path in source.glob("*.txt"):
        put(tmp_path / "all" / path.name, path.read_bytes())
    for number in {*table[:, 0], *np.loadtxt(source / "fold01.txt")}:
        put(tmp_path / f"all/Vehicules512/{number:08.0f}_co.png", size=(512, 512), mode="1")
    dataset = open_dataset(tmp_path / "all")
    counts = Counter(dataset.names[label] for s in dataset.samples for label in s.labels)
    assert [len(part) for part in dataset.train_and_val()] == [1089, 121]
    assert counts.total() + sum("dropped" in problem for problem in dataset.problems) == len(table)
    assert counts["plane"] == (table[:, 12] == 31).sum()


def test_dotas_quadrilaterals_and_difficult_objects(tmp_path):
    write_dota(tmp_path, {"01": []})
    text = "20.5 1 40 10 30 30.5 10 20 large-vehicle\n0 0 90 0 90 50 0 50 storage tank 1\n"
    put(tmp_path / "labelTxt/01.txt", text)
    (tmp_path / "labelTxt").rename(tmp_path / "annfiles")
    dataset = open_dataset(tmp_path)
    assert contents(dataset) == {"01": [("large-vehicle", 10, 1, 40, 30.5)]}
    assert dataset.samples[0].ignored.tolist() == [[0, 0, 90, 50, 1]]

    pool = ImagePool(dataset.samples, Framing.usual(200), 1, CPU, 0, dataset.bands)
    [[source]] = pool.load([[0]])
    red = pool.pixels[0, :, 0].view(200, 200)
    assert (len(source.rows), red[20, 20], red[40, 80], red[40, 100]) == (1, 128, 114, 128)
    with pytest.warns(UserWarning, match="1 were left out"):
        convert(dataset, "yolo", tmp_path / "yolo")
    convert(dataset, "coco", tmp_path / "coco")
    assert open_dataset(tmp_path / "coco").samples[0].ignored.tolist() == [[0, 0, 90, 50, 1]]
