import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import rsfast
from benchmarks.papers import PAPERS
from rsfast.models.summary import summarise

BIN_WEIGHTS = 16  # constants here, parameters in the published counts


@pytest.mark.parametrize(
    ("name", "parameters", "gflops", "attention"),
    [
        ("yolov8n", 3_014_748, 8.10, 0),
        ("yolov8n-esha", 3_278_588, 8.33, 0.16),
        ("yolov8n-pfem", 3_252_860, 8.50, 0),
        ("rs-featfusenet", 3_516_700, 8.72, 0.16),
        ("yolov5n", 2_512_364, 7.08, 0),
        ("yolov3-tiny", 12_142_408, 18.94, 0),
    ],
)
def test_parameters_and_gflops(name, parameters, gflops, attention):
    with rsfast.use_backend("fused"):
        summary = summarise(name)
    assert (
        summary.parameters == parameters - BIN_WEIGHTS == sum(n.parameters for n in summary.layers)
    )
    assert (round(summary.gflops, 2), round(summary.attention_gflops, 2)) == (gflops, attention)
    assert sum(layer.gflops for layer in summary.layers) == pytest.approx(summary.gflops)


@pytest.mark.parametrize("name", [name for name in PAPERS if PAPERS[name].gflops])
def test_gflops_are_the_papers(name):
    """docs/models.md explains the two rows that no reading of the paper reproduces."""
    reconciled = name not in ("yolov5n-esha", "ghostnet-esha")
    assert (summarise(name).gflops == pytest.approx(PAPERS[name].gflops, rel=0.05)) == reconciled


def test_fessd_has_the_papers_parameters():
    assert summarise("fessd", 7).parameters == pytest.approx(32_168_285, rel=0.03)


def test_ssd_is_as_large_as_torchvisions():
    detection = pytest.importorskip("torchvision.models.detection")
    theirs = detection.ssd300_vgg16(weights_backbone=None, num_classes=8).eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        theirs.head(list(theirs.backbone(torch.rand(1, 3, 300, 300)).values()))
    ours = summarise("ssd", 7)
    assert ours.parameters == sum(p.numel() for p in theirs.parameters())
    assert ours.gflops == pytest.approx(counter.get_total_flops() / 1e9)


@pytest.mark.parametrize("name", ["fessd", "mobilenetv3-esha-pfem"])
def test_the_count_is_the_same_on_every_back_end(name):
    found = []
    for backend in ("auto", "fused", "reference"):
        with rsfast.use_backend(backend):
            found.append(summarise(name))
    assert found[0] == found[1] == found[2]
    assert sum(layer.gflops for layer in found[0].layers) == pytest.approx(found[0].gflops)
    assert sum(layer.parameters for layer in found[0].layers) == found[0].parameters


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("ssd", ""),
        ("ssd-dfe-sfe", "DFE SFE"),
        ("ssd-sam", "SAM"),
        ("ssd-fpam", "FPAM"),
        ("fessd", "DFE FPAM SAM SFE"),
        ("fessd-no-sam-no-dfe", "FPAM SFE"),
        ("ghostnet-pfem-esha", "ESHA PFEM"),
        ("yolov3-tiny-esha", "ESHA"),
    ],
)
def test_a_name_switches_its_modules(name, modules):
    with torch.device("meta"):
        kinds = {type(layer).__name__ for layer in rsfast.create_model(name).modules()}
    assert kinds & {"DFE", "ESHA", "FPAM", "PFEM", "SAM", "SFE"} == set(modules.split())


def test_improved_c2f_rows_of_table_1():
    layers = {n.name: n.parameters for n in summarise("rs-featfusenet").layers}
    assert [layers[f"neck.{n}"] for n in ("fine", "middle", "coarse")] == [48_736, 169_152, 674_176]


@pytest.mark.parametrize(("size", "anchors"), [((64, 96), 126), ((50, 70), 7 * 9 + 4 * 5 + 2 * 3)])
def test_output_shape_for_any_size_and_bands(size, anchors):
    model = rsfast.create_model("rs-featfusenet", num_classes=7, in_channels=5).eval()
    assert model(torch.rand(2, 5, *size)).shape == (2, 11, anchors)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *(
            (name, {}, f"'{name}'.*rs-featfusenet")
            for name in ("yolo9", "ssd-esha", "ssd-sam-sam", "fessd-sam")
        ),
        ("yolov8n", {"num_classes": 0}, "at least one class"),
        ("yolov8n", {"backbone": "resnet18"}, "Only ssd and fessd"),
        ("yolov8n", {"pretrained": True}, "no ImageNet weights"),
        ("yolov8n", {"box_loss": "l2"}, "siou.*'l2'"),
        ("fessd", {"backbone": "hf-hub:someone/model"}, "vgg16 or resnet18"),
        ("fessd", {"box_loss": "giou"}, "smooth L1"),
        ("fessd", {"gamma": -1}, "gamma"),
    ],
)
def test_bad_arguments(name, options, message):
    with pytest.raises(ValueError, match=message):
        rsfast.create_model(name, **options)


def test_bad_images():
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\)"):
        rsfast.create_model("yolov8n")(torch.rand(1, 4, 64, 64))
    with pytest.raises(ValueError, match=r"at least 300 px.*\(299, 400\)"):
        rsfast.create_model("ssd", backbone="resnet18")(torch.rand(1, 3, 299, 400))
