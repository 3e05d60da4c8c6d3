"""Every model on the kernels, beside its own reference back end."""

import pytest

from benchmarks.papers import PAPERS, Printed
from benchmarks.report import Model
from rsfast.diagnostics.cases import CLASSES, model_case
from rsfast.diagnostics.speed import Contender, Setting, race
from rsfast.models import MODEL_NAMES
from rsfast.models.summary import summarise
from rsfast.ops.devices import DTYPES

BATCH = 4
MODELS = [*((name, None) for name in MODEL_NAMES), ("fessd", "resnet18"), ("ssd", "resnet18")]


@pytest.mark.parametrize(("name", "backbone"), MODELS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_model(record, device, name, backbone, precision):
    times = []
    for training, batch in ((False, 1), (True, BATCH)):
        case = model_case(name, batch, None, with_targets=training, backbone=backbone)
        setting = Setting(device, DTYPES[precision], training)
        ways = {way: Contender(case, setting, way, "channels-last") for way in ("fused", "eager")}
        times.append(race(ways, 2))
    printed = PAPERS.get(name if backbone is None else None, Printed(None, None))
    summary = summarise(name, CLASSES, None, backbone)
    record(Model(summary, backbone, printed, precision, *times))
