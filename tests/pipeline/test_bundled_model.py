"""The weights that come with the package."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

import rsfast
from rsfast.data import open_dataset
from rsfast.models.weights import BUNDLED

CARD = Path(__file__).parents[2] / "docs/model-card.md"


def test_it_is_in_float16_and_comes_with_its_terms():
    assert {t.dtype for t in safetensors.torch.load_file(BUNDLED).values() if t.dim() > 1} == {
        torch.float16
    }
    assert BUNDLED.stat().st_size < 7.3e6
    assert "research use only" in BUNDLED.with_name("TERMS.txt").read_text()


def test_it_scores_what_its_card_says(nwpu):
    metrics = rsfast.evaluate(rsfast.load(precision="float32"), nwpu, "val")
    found = {name: (c.ap50, c.ap50_95) for name, c in metrics.classes.items()}
    for name, figures in (found | {"Mean": (metrics.map50, metrics.map50_95)}).items():
        row = re.search(rf"\| {name} \| \d+ \| (\S+) \| (\S+) \|", CARD.read_text())
        assert [float(n) / 100 for n in row.groups()] == pytest.approx(figures, abs=0.003)


def test_the_commands_need_no_weights(run, nwpu, tmp_path):
    data = open_dataset(nwpu)
    sample = max(data.split("val"), key=lambda s: (s.labels == 0).sum())
    status, out, _ = run("predict", sample.image, "--json")
    [record] = json.loads(out)
    planes = [found for found in record["detections"] if found["name"] == "airplane"]
    assert (status, len(planes)) == (0, pytest.approx((sample.labels == 0).sum(), abs=2))
    assert run("explain", sample.image)[0] == 0
    pytest.importorskip("onnxruntime")
    assert (run("export")[0], (tmp_path / "rs-featfusenet-nwpu.onnx").is_file()) == (0, True)
