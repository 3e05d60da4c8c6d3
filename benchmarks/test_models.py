import pytest

from rsfast.diagnostics.cases import model_case


@pytest.mark.parametrize("name", ["rs-featfusenet", "yolov8n"])
@pytest.mark.parametrize("training", [True, False], ids=["step", "inference"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_model(race, name, training, precision):
    case = model_case(name, 8 if training else 1, 640, with_targets=training)
    table = "Models, against the reference back end"
    found = race(table, case, precision, training=training, seconds=12 if training else 3)
    assert found.fused_saved_mb <= found.eager_saved_mb
