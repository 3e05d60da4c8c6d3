"""SAM, the multibox loss, and FESSD's step beside its convolutions."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import rsfast
from benchmarks.report import Floor
from benchmarks.ssd_peer import TorchvisionLoss
from rsfast import ops
from rsfast.diagnostics import speed
from rsfast.diagnostics.cases import model_case, multibox_loss_case, sam_case
from rsfast.ops.devices import DTYPES


@pytest.mark.parametrize("shape", [(4, 512, 38, 38), (1, 512, 64, 64), (2, 128, 64, 64)], ids=str)
def test_sam(race, device, shape):
    precision = "float16" if device.type == "cuda" else "float32"
    found = race("Targets", sam_case(shape), precision, compiled=True, seconds=6, target=1)
    assert found.speed_up() >= 1


@pytest.mark.parametrize("focal", [True, False], ids=["focal", "mined"])
@pytest.mark.parametrize(("batch", "boxes"), [(8, 30), (32, 5), (8, 1000)])
def test_multibox_loss(race, focal, batch, boxes):
    """The peer has only the mined form."""
    case = multibox_loss_case(batch, boxes, focal=focal)

    def theirs():
        ours = case.module()
        return TorchvisionLoss(ours.targets, ours.priors, batch)

    found = race("Targets", case, "float32", seconds=4, target=5, peer=replace(case, module=theirs))
    assert found.speed_up() >= 5


class Convolutions(speed.Contender):
    """Only the step's convolutions, forward and backward, each on maps of its own."""

    def __init__(self, case, setting, way):
        super().__init__(case, setting, way, "channels-last")
        self.calls = []

        def note(conv, inputs, y):
            x = inputs[0].detach().requires_grad_(inputs[0].requires_grad)
            leaves = [t for t in (x, *conv.parameters()) if t.requires_grad]
            self.calls.append((conv, x, leaves, torch.randn_like(y)))

        layers = [m for m in self.module.modules() if isinstance(m, nn.Conv2d)]
        hooks = [layer.register_forward_hook(note) for layer in layers]
        with rsfast.use_backend("reference"):
            self.forward()
        for hook in hooks:
            hook.remove()

    def step(self):
        device, dtype = self.setting.device, self.setting.dtype
        for conv, x, leaves, upstream in self.calls:
            with torch.autocast(device.type, dtype if self.autocast else None, self.autocast):
                y = ops.convolution(x, conv)
            torch.autograd.grad(y, leaves, upstream)
        if device.type == "cuda":
            torch.cuda.synchronize(device)


@pytest.mark.parametrize("backbone", ["vgg16", "resnet18"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_step(record, device, backbone, precision):
    case = model_case("fessd", 8, None, with_targets=True, backbone=backbone)
    setting, contenders = speed.Setting(device, DTYPES[precision]), {}
    for way in ("fused", "eager"):
        contenders[way] = speed.Contender(case, setting, way, "channels-last")
        contenders[f"{way} convolutions"] = Convolutions(case, setting, way)
    record(Floor(case.title, precision, speed.race(contenders, 10)))
