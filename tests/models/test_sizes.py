import pytest
import torch

import rsfast
from rsfast.models.summary import summarise

BIN_WEIGHTS = 16  # constants here, parameters in the published counts


@pytest.mark.parametrize(
    ("name", "parameters", "gflops", "attention"),
    [
        ("yolov8n", 3_014_748, 8.10, 0),
        ("yolov8n-esha", 3_278_588, 8.33, 0.16),
        ("yolov8n-pfem", 3_252_860, 8.50, 0),
        ("rs-featfusenet", 3_516_700, 8.72, 0.16),
    ],
)
def test_parameters_and_gflops(name, parameters, gflops, attention):
    with rsfast.use_backend("fused"):
        summary = summarise(rsfast.create_model(name, num_classes=20))
    assert (
        summary.parameters == parameters - BIN_WEIGHTS == sum(n.parameters for n in summary.layers)
    )
    assert (round(summary.gflops, 2), round(summary.attention_gflops, 2)) == (gflops, attention)
    assert sum(layer.gflops for layer in summary.layers) == pytest.approx(summary.gflops)


def test_improved_c2f_rows_of_table_1():
    layers = {n.name: n.parameters for n in summarise(rsfast.create_model("rs-featfusenet")).layers}
    assert [layers[f"neck.{n}"] for n in ("fine", "middle", "coarse")] == [48_736, 169_152, 674_176]


@pytest.mark.parametrize(("size", "anchors"), [((64, 96), 126), ((50, 70), 7 * 9 + 4 * 5 + 2 * 3)])
def test_output_shape_for_any_size_and_bands(size, anchors):
    model = rsfast.create_model("rs-featfusenet", num_classes=7, in_channels=5).eval()
    assert model(torch.rand(2, 5, *size)).shape == (2, 11, anchors)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"'yolo9'.*rs-featfusenet"):
        rsfast.create_model("yolo9")
    with pytest.raises(ValueError, match="at least one class"):
        rsfast.create_model("yolov8n", num_classes=0)
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\)"):
        rsfast.create_model("yolov8n")(torch.rand(1, 4, 64, 64))
