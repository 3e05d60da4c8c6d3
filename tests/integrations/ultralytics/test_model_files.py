"""rsfast's layers in Ultralytics' model files."""

import base64
import gzip
import io
import json
from pathlib import Path

import pytest
import torch

import rsfast
from rsfast.nn import EMA, ESHA, MHSA, PFEM
from tests.integrations.helpers import assert_as_accurate_as_before

SCALES = {"n": (0.25, 1024), "s": (0.5, 1024), "m": (0.75, 768), "l": (1, 512), "x": (1.25, 512)}
FILE = """
nc: 3
scales:
  n: [0.33, 0.25, 1024]
  s: [0.33, 0.5, 1024]
  m: [0.67, 0.75, 768]
  l: [1, 1, 512]
  x: [1, 1.25, 512]
backbone:
  - [-1, 1, Conv, [64, 8, 8, 0]]
  - [-1, 1, EMA, []]
  - [-1, 3, C2fPFEM, [64, true]]
  - [-1, 1, Conv, [1024, 1, 2]]
  - [-1, 1, MHSA, [1024, {heads: 2}]]
  - [2, 3, PFEM, []]
  - [4, 1, ESHA, [{factor: 8}]]
head:
  - [[5, 6], 1, Detect, [nc]]
"""


def write(folder, text=FILE):
    (folder / "yolov8-mine.yaml").write_text(text)


@pytest.mark.parametrize("scale", SCALES)
def test_channels_are_inferred_at_every_scale(fused_yolo, tmp_path, monkeypatch, scale):
    monkeypatch.chdir(tmp_path)
    write(tmp_path)
    model, (width, most) = fused_yolo(f"yolov8{scale}-mine.yaml").model, SCALES[scale]
    layers, narrow, wide = model.model, int(64 * width), int(most * width)
    repeats = {"n": 1, "s": 1, "m": 2}.get(scale, 3)
    assert [type(layers[i]) for i in (1, 4, 6)] == [EMA, MHSA, ESHA]
    assert layers[1].groups * layers[1].gn.num_channels == narrow
    assert [b.pfem.gate.in_channels for b in layers[2].m] == [narrow // 2] * repeats
    assert (layers[4].heads, layers[4].proj.in_features, layers[6].ema.groups) == (2, wide, 8)
    pfems = [m for m in layers[5].modules() if type(m) is PFEM]
    assert [m.gate.in_channels for m in pfems] == [narrow] * repeats
    assert model.save == [2, 4, 5, 6]
    assert model.eval()(torch.rand(1, 3, 32, 48))[0].shape == (1, 7, 4 * 6 + 2 * 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("[-1, 1, EMA, [8]]", r"Layer 1, EMA: Its input has 16 channels, which 8 does not give"),
        ("[-1, 1, EMA, [{factor: 5}]]", "Layer 1, EMA: 16 channels do not split into 5 groups"),
        ("[-1, 1, EMA, [{groups: 4}]]", "no option groups. It takes: factor"),
        ("[-1, 1, PFEM, [{eps: 0.1}]]", "no option eps. It takes: none"),
        ("[[-1, 0], 1, EMA, []]", r"Layer 1, EMA, takes one input"),
    ],
)
def test_a_mistake_in_a_row_is_named(fused_yolo, tmp_path, row, message):
    write(tmp_path, FILE.replace("[-1, 1, EMA, []]", row))
    with pytest.raises(ValueError, match=message):
        fused_yolo(tmp_path / "yolov8-mine.yaml")


def test_ultralytics_itself_is_left_as_it_was(ultralytics, fused_yolo, tmp_path, monkeypatch):
    write(tmp_path)
    fused_yolo(tmp_path / "yolov8-mine.yaml")
    with pytest.raises(KeyError, match="EMA"):
        ultralytics.YOLO(tmp_path / "yolov8-mine.yaml")
    monkeypatch.setattr(ultralytics.nn.tasks, "EMA", torch.nn.Tanh, raising=False)  # a user's own
    assert type(fused_yolo(tmp_path / "yolov8-mine.yaml").model.model[1]) is torch.nn.Tanh


def test_the_shipped_file_is_rs_featfusenet(fused_yolo, launches, tmp_path):
    yolo = fused_yolo("rs-featfusenet.yaml")
    assert sum(p.numel() for p in yolo.parameters()) == 3_516_700
    rsfast.restore(yolo)
    torch.nn.init.normal_(yolo.model.model[22].mhsa.proj.weight, 0, 0.05)
    report = assert_as_accurate_as_before(yolo.model, torch.rand(2, 3, 96, 96))
    assert report.fused["model.15"] == "concatenation"
    assert report.fused["criterion"] == "detection loss, with Focal-CIoU (gamma 0.5, hard)"

    yolo.save(tmp_path / "saved.pt")
    ours, x = rsfast.load(tmp_path / "saved.pt", "cpu").model, torch.rand(1, 3, 96, 64)
    assert ours.architecture.name == "rs-featfusenet"
    expected = yolo.model.half().float().eval()(x)[0]
    torch.testing.assert_close(ours.eval()(x), expected, rtol=1e-4, atol=1e-4)


def test_its_scales_and_a_users_copy(fused_yolo, tmp_path, monkeypatch):
    from rsfast.integrations.ultralytics.model_files import SHIPPED

    monkeypatch.chdir(tmp_path)
    assert fused_yolo("rs-featfusenet-s.yaml").model.model[22].mhsa.proj.in_features == 512
    Path(SHIPPED.name).write_text(SHIPPED.read_text().replace("nc: 20", "nc: 2"))
    assert len(fused_yolo("rs-featfusenet-s.yaml").names) == 2
    with pytest.raises(FileNotFoundError):
        fused_yolo("elsewhere/rs-featfusenet.yaml")


def test_yolov8s_weights_reach_the_head_past_the_added_layer(
    ultralytics, fused_yolo, tmp_path, settings
):
    source = ultralytics.YOLO("yolov8n.yaml")
    for tensor in source.model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape).half() * 0.05)
    source.save(tmp_path / "source.pt")
    expected = {k.replace(".22.", ".23."): t for k, t in source.model.state_dict().items()}
    found = fused_yolo("rs-featfusenet.yaml").load(tmp_path / "source.pt").model.state_dict()
    outputs = {name for name in expected if ".cv3." in name and name.split(".")[4] == "2"}
    differing = {
        name
        for name, t in expected.items()
        if not torch.allclose(found[name].sum(), t.sum(), rtol=1e-3)
    }
    assert differing == outputs  # there are 20 classes here, and were 80

    yolo = fused_yolo("rs-featfusenet.yaml")
    yolo.train(
        **settings, pretrained=str(tmp_path / "source.pt"), freeze=23, lr0=0, optimizer="SGD"
    )
    name = "model.23.cv2.0.0.conv.weight"
    torch.testing.assert_close(yolo.model.state_dict()[name], expected[name], rtol=1e-3, atol=1e-4)


def test_stored_layers_open_and_give_their_output(ultralytics):
    """Checkpoints pickle these classes, so their paths and attributes must last."""
    record = json.loads(gzip.decompress(Path(__file__).with_name("layers.json.gz").read_bytes()))
    layers = torch.load(io.BytesIO(base64.b64decode(record["pickle"])), weights_only=False)
    x, expected = (torch.tensor(record[name]) for name in ("input", "output"))
    torch.testing.assert_close(layers.eval()(x), expected, rtol=1e-4, atol=1e-4)
