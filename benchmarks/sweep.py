"""Cases drawn at random, so that no kernel was tuned to them, and the machine's limits."""

import itertools
import math
import random
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import rsfast
from rsfast.diagnostics import cases
from rsfast.diagnostics.cases import FORMATS, Case
from rsfast.diagnostics.speed import Contender, Setting, race
from rsfast.nn.blocks import Conv
from rsfast.ops.devices import DTYPES, training_dtype

BATCHES, WIDTHS, CLASSES = (1, 1, 2, 5, 16, 64), (24, 48, 80, 576), (1, 20, 200)
IMAGES = ((320, 320), (800, 800), (1024, 1024), (544, 960), (1024, 352))
# Larger cases are drawn again, since eager PyTorch would take seconds a step on a CPU.
MOST_GFLOPS, MOST_ELEMENTS, MOST_SAMPLES = 50, 15e6, 4e6
EMULATED_COST = 100  # of a 16-bit type that a CPU has no arithmetic for


class Draw(NamedTuple):
    case: Case
    setting: Setting
    layout: str
    threads: int
    gflops: float
    elements: int  # that it must read or write

    @property
    def title(self):
        work = "step" if self.setting.training else "inference"
        dtype = str(self.setting.dtype).removeprefix("torch.")
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}"
        on_cpu = self.setting.device.type == "cpu"
        return f"{self.case.title}, {work}, {dtype}, {self.layout}{threads * on_cpu}"


def a_map(rng, strides=(8, 16, 32)):
    stride = rng.choice(strides)
    return rng.choice(BATCHES), rng.choice(WIDTHS), *(n // stride for n in rng.choice(IMAGES))


class PlainBlock(rsfast.nn.ConvBNAct):
    def forward(self, x, residual=None, *, residual_first=False):
        y = self.bn(self.conv(x))
        y = y if residual is None else y + residual
        return y.relu_() if self.activation == "relu" else y


class PlainConv(Conv):
    def forward(self, x):
        return self.conv(x).relu_() if self.relu else self.conv(x)


def with_plain_blocks(module, x):
    """One of FESSD's modules, without the time that rsfast's checks take."""
    if not hasattr(module, "is_plain"):
        module.is_plain, plain = True, {rsfast.nn.ConvBNAct: PlainBlock, Conv: PlainConv}
        for layer in module.modules():
            layer.__class__ = plain.get(type(layer), type(layer))
    return module(x)


def module_case(kind, shape, plain=with_plain_blocks):
    inputs = cases.ema_case(shape, 1).inputs
    return Case(getattr(kind, "func", kind).__name__, shape, partial(kind, shape[1]), inputs, plain)


def plain_c2f(module, x):
    maps = list(cases.plain_block(module.cv1, x).chunk(2, dim=1))
    for block in module.m:
        maps.append(maps[-1] + cases.plain_block(block.cv2, cases.plain_block(block.cv1, maps[-1])))
    return cases.plain_block(module.cv2, torch.cat(maps, dim=1))


def c2f(rng):
    shape = a_map(rng)
    kind = partial(rsfast.nn.C2f, out_channels=shape[1], depth=rng.choice((1, 2)), shortcut=True)
    return module_case(kind, shape, plain_c2f)


def esha(rng):
    shape = a_map(rng, (16, 32))
    ema, mhsa = cases.ema_case(shape).plain, cases.mhsa_case(shape).plain
    kind = partial(rsfast.nn.ESHA, factor=8)
    return module_case(kind, shape, lambda m, x: mhsa(m.mhsa, ema(m.ema, x)))


def block(rng):
    size, stride = rng.choice(((1, 1), (3, 1), (3, 2)))
    return cases.block_case(a_map(rng, (4, 8, 16, 32)), rng.choice(WIDTHS), size, stride)


def with_classes(rng, make):
    case = make(classes=(count := rng.choice(CLASSES)))
    return replace(case, name=f"{case.name.rstrip(',')}, {count} class{'es' * (count > 1)},")


def model(rng, *, with_targets, folds=False):
    hosts = ("rs-featfusenet", "yolov8n", "yolov5n-pfem", "yolov3-tiny", "ghostnet", "mobilenetv3")
    name, backbone = rng.choice([*((host, None) for host in hosts), ("fessd", "resnet18")])
    sizes, options = (rng.choice(BATCHES), rng.choice(IMAGES)), {"with_targets": with_targets}
    make = partial(cases.model_case, name, *sizes, backbone=backbone, **options)
    return replace(with_classes(rng, make), folds=folds)


def loss(rng, make, *sizes, **options):
    boxes = rng.choice((1, 7, 300))
    return with_classes(rng, partial(make, rng.choice(BATCHES), boxes, *sizes, **options))


STEP, INFERENCE, BOTH = (True,), (False,), (True, False)
SUBJECTS = {
    "EMA": (lambda rng: cases.ema_case(a_map(rng), rng.choice((4, 8))), BOTH),
    "MHSA": (lambda rng: cases.mhsa_case(a_map(rng, (16, 32))), BOTH),
    "ESHA": (esha, BOTH),
    "PFEM": (lambda rng: cases.pfem_case(a_map(rng)), BOTH),
    "ConvBNAct": (block, BOTH),
    "C2f": (c2f, BOTH),
    "SAM": (lambda rng: cases.sam_case(a_map(rng, (16, 32))), BOTH),
    "SFE": (lambda rng: module_case(rsfast.nn.SFE, a_map(rng)), BOTH),
    "DFE": (lambda rng: module_case(rsfast.nn.DFE, a_map(rng)), BOTH),
    "FPAM": (lambda rng: module_case(rsfast.nn.FPAM, a_map(rng)), BOTH),
    "Box losses": (
        lambda rng: cases.box_loss_case(
            rng.choice(("focal-ciou", "giou", "siou", "wiou-v3")), int(10 ** rng.uniform(0, 6))
        ),
        BOTH,
    ),
    "Detection loss": (lambda r: loss(r, cases.detection_loss_case, r.choice(IMAGES)[0]), STEP),
    "Multibox loss": (lambda r: loss(r, cases.multibox_loss_case, focal=r.random() < 0.5), STEP),
    "Mosaic": (
        lambda r: cases.mosaic_case(r.choice(BATCHES), r.choice((1, 3, 4)), r.choice(IMAGES)[0]),
        INFERENCE,
    ),
    "Models, step": (partial(model, with_targets=True), STEP),
    "Models, eval mode": (partial(model, with_targets=False), INFERENCE),
    "Models, for_inference": (partial(model, with_targets=False, folds=True), INFERENCE),
}


def costs(case, training):
    """GFLOPs, and the elements that cross its boundary. A step reads its inputs twice."""
    passes = 3 if training else 1
    with torch.device("meta"), rsfast.use_backend("reference"):
        if case.name == "Mosaic":
            return 0, 2 * math.prod(case.shape)
        inputs = sum(t.numel() for t in case.inputs())
        if len(case.shape) != 4:
            return 0, passes * inputs
        module = case.module().eval()
        with FlopCounterMode(display=False) as counter:
            outputs = module(torch.empty(case.shape)).numel()
    inputs += sum(p.numel() for p in module.parameters())
    return passes * counter.get_total_flops() / 1e9, passes * inputs + (1 + training) * outputs


def draws(subject, device, seed):
    """Every precision, memory format, mode and thread count in turn, on random shapes."""
    make, modes = SUBJECTS[subject]
    rng, on_cpu = random.Random(f"{subject} {seed}"), device.type == "cpu"
    threads = sorted({1, torch.get_num_threads()}) if on_cpu else [torch.get_num_threads()]
    for dtype, layout, training, count in itertools.product(
        DTYPES.values(), FORMATS, modes, threads
    ):
        is_emulated = on_cpu and dtype not in (torch.float32, training_dtype(device))
        if is_emulated and subject.startswith("Models"):
            continue
        room = 1 / EMULATED_COST if is_emulated else 1 if on_cpu else 30
        while True:
            case = make(rng)
            if case.shape[1] == 3 and math.prod(case.shape) > max(1, room) * MOST_SAMPLES:
                continue  # without the time that counting a model takes
            gflops, elements = costs(case, training)
            if gflops <= room * MOST_GFLOPS and elements <= max(1, room) * MOST_ELEMENTS:
                break
        yield Draw(case, Setting(device, dtype, training), layout, count, gflops, elements)


@cache
def limits(device, dtype, threads):
    """GB a second in a large copy, and GFLOPs a second in a convolution that suits the library."""
    scale = 1 if device.type == "cpu" else 64
    if device.type == "cpu" and dtype is not training_dtype(device):
        dtype = torch.float32  # in which the kernels then compute
    copy, conv = (
        Case("", shape, module, lambda shape=shape: [torch.randn(shape)], lambda m, x: m(x))
        for shape, module in (
            ((max(16, 2 * scale), 256, 128, 128), nn.ReLU),
            ((2 * scale, 256, 64, 64), partial(nn.Conv2d, 256, 256, 3, padding=1)),
        )
    )
    setting = Setting(device, dtype, training=False)
    named = {"copy": copy, "conv": conv}
    times = race({k: Contender(c, setting, "eager", "channels-last") for k, c in named.items()}, 1)
    moved = 2 * math.prod(copy.shape) * dtype.itemsize
    return moved / times["copy"] / 1e6, 1e3 * costs(conv, False)[0] / times["conv"]


def floor_ms(draw):
    bandwidth, rate = limits(draw.setting.device, draw.setting.dtype, draw.threads)
    return max(
        draw.elements * draw.setting.dtype.itemsize / bandwidth / 1e6, 1e3 * draw.gflops / rate
    )
