"""Ultralytics as the peer. Its import changes OMP_NUM_THREADS, so torch is imported first."""

import math
import os
import shutil
import tempfile
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

import rsfast
from rsfast.data import open_dataset
from rsfast.data.formats.nwpu import NAMES
from rsfast.data.images import image_size
from rsfast.diagnostics import cases
from rsfast.diagnostics.speed import Contender


@cache
def ultralytics():
    """Offline, with settings of its own and a local font."""
    import matplotlib

    ultralytics.home = tempfile.TemporaryDirectory()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=ultralytics.home.name)
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    package = import_module("ultralytics")
    for part in ("data.utils", "nn.tasks"):
        import_module(f"ultralytics.{part}")

    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    shutil.copy(font, package.utils.USER_CONFIG_DIR / "Arial.ttf")
    return package


class Plain(nn.Module):
    """One of rsfast's modules, by its formula in plain PyTorch."""

    def __init__(self, case):
        super().__init__()
        self.module, self.formula = case.module(), case.plain

    def forward(self, x):
        return self.formula(self.module, x)


class ThenAttention(nn.Module):
    def __init__(self, layer, channels):
        super().__init__()
        self.layer, self.f, self.i = layer, layer.f, layer.i  # its place in their graph
        shape = (1, channels, 1, 1)
        self.esha = nn.Sequential(Plain(cases.ema_case(shape)), Plain(cases.mhsa_case(shape)))

    def forward(self, x):
        y = self.layer(x)
        return y + self.esha(y)


def their_model(name="yolov8n"):
    model = ultralytics().nn.tasks.DetectionModel(f"{name}.yaml", nc=cases.CLASSES, verbose=False)
    model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)
    return model


def their_labels(targets, imgsz):
    low, high = targets[:, 2:4] / imgsz, targets[:, 4:] / imgsz
    boxes = torch.cat([(low + high) / 2, high - low], dim=1)
    return {"batch_idx": targets[:, 0], "cls": targets[:, 1:2], "bboxes": boxes}


class Detector(nn.Module):
    """Their model and loss. RS-FeatFuseNet adds PFEM and ESHA, and is spared the focal weight."""

    def __init__(self, name):
        super().__init__()
        self.model = their_model("yolov8n" if name == "rs-featfusenet" else name)
        if name == "rs-featfusenet":
            layers = self.model.model
            for block in (layers[index].m[0] for index in (15, 18, 21)):
                pfem = Plain(cases.pfem_case((1, block.cv1.conv.in_channels, 1, 1)))
                block.cv1 = nn.Sequential(pfem, block.cv1)
            layers[21] = ThenAttention(layers[21], 256)

    def forward(self, images, targets):
        return self.loss(self.model(images), targets, images.shape[-1])

    @torch.compiler.disable  # as their trainer does, since its shapes change with the data
    def loss(self, predictions, targets, imgsz):
        return self.model.loss(their_labels(targets, imgsz), predictions)[0].sum()


class Accelerated(Contender):
    """Someone else's model after rsfast.accelerate, on the default back end."""

    def __init__(self, case, setting, layout):
        super().__init__(case, setting, "fused", layout)
        self.backend = "auto"
        rsfast.accelerate(self.module)


def step_case(case):
    return replace(case, module=partial(Detector, case.name))


class Loss(nn.Module):
    def __init__(self, case):
        super().__init__()
        own, self.criterion = case.module(), None
        self.levels = own.levels
        self.register_buffer("targets", own.targets)

    def forward(self, boxes, scores):
        if self.criterion is None:
            self.criterion = their_model().to(boxes.device).init_criterion()
        maps = [boxes.new_empty(len(boxes), 0, n.height, n.width) for n in self.levels]
        labels = their_labels(self.targets, self.levels[0].stride * self.levels[0].width)
        return self.criterion({"boxes": boxes, "scores": scores, "feats": maps}, labels)[0]


def loss_case(case):
    """On the same logits, laid out as their head gives them."""

    def inputs():
        return [t.detach().mT.contiguous().requires_grad_() for t in case.inputs()]

    return replace(case, module=partial(Loss, case), inputs=inputs)


def write_dataset(data, folder):
    """The same images and boxes in their layout. Returns the data file."""
    dataset = open_dataset(data)
    for split, samples in zip(("train", "val"), dataset.train_and_val(), strict=True):
        images, labels = (folder / kind / split for kind in ("images", "labels"))
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for number, sample in enumerate(samples):
            shutil.copy(sample.image, images / f"{number}{sample.image.suffix}")
            low, high = sample.boxes.reshape(-1, 2, 2).swapaxes(0, 1) / image_size(sample.image)
            rows = zip(sample.labels, *((low + high) / 2).T, *(high - low).T, strict=True)
            lines = (" ".join(map(str, row)) + "\n" for row in rows)
            (labels / f"{number}.txt").write_text("".join(lines))
    path = folder / "data.yaml"
    path.write_text(f"train: images/train\nval: images/val\nnames: {list(dataset.names)}\n")
    return path


def write_checkpoint(path, images, passing):
    """Ultralytics' untrained yolov8n, with biases that let so many anchors of an image pass."""
    torch.manual_seed(0)
    model = ultralytics().nn.tasks.DetectionModel("yolov8n.yaml", nc=10, verbose=False)
    images = torch.stack(images) / 255
    with torch.no_grad():
        for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
            norm.momentum = 1.0
            norm.weight *= 0.5
        for branch in model.model[-1].cv3:
            branch[-1].bias.zero_()
        model(images)
        logits = model.eval()(images)[0][:, 4:].amax(1).logit()
        for branch in model.model[-1].cv3:
            branch[-1].bias += (
                math.log(1 / 3) - logits.flatten().topk(passing * len(images)).values[-1]
            )
    model.names = dict(enumerate(NAMES))
    torch.save({"model": model, "train_args": {"imgsz": 640}}, path)
    return path
