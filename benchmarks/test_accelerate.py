"""Other people's models, after rsfast.accelerate and before. None may get slower."""

from functools import partial

import pytest
import torch
from torch import nn

from benchmarks import peer
from benchmarks.report import Acceleration
from rsfast.diagnostics.cases import FORMATS, Case
from rsfast.diagnostics.speed import Contender, Setting, race


class Logits(nn.Module):
    """One of Ultralytics' detectors, without its loss."""

    def __init__(self, name):
        super().__init__()
        self.model = peer.their_model(name)

    def forward(self, images):
        y = self.model(images)
        return torch.cat([y["boxes"], y["scores"]], dim=1) if self.training else y[0]


@pytest.mark.parametrize("training", [True, False], ids=["step", "inference"])
@pytest.mark.parametrize(("batch", "side"), [(2, 64), (1, 224), (16, 224)])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "yolo11n"])
def test_accelerate(record, device, name, batch, side, training):
    if name.startswith("yolo"):
        module = partial(Logits, name)
        try:
            peer.ultralytics()
        except ImportError:
            pytest.skip("needs Ultralytics")
    else:
        module = partial(pytest.importorskip("torchvision.models").get_model, name)
    shape, setting = (batch, 3, side, side), Setting(device, training=training)
    case, after, before = Case(name, shape, module, lambda: [torch.rand(shape)]), {}, {}
    for layout in FORMATS:
        ours, theirs = (
            peer.Accelerated(case, setting, layout),
            Contender(case, setting, "eager", layout),
        )
        after[layout], before[layout] = race({"after": ours, "before": theirs}, 3).values()
    record(Acceleration(case.title, "step" if training else "inference", after, before, 1.0))
