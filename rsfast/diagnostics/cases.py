"""What is measured: modules with their inputs, and the same maths in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsfast import ops
from rsfast.data.augment import CANDIDATES, Source, plan_mosaics
from rsfast.models import create_model
from rsfast.models.ssd import FOCAL_GAMMA, NEGATIVES_A_MATCH
from rsfast.models.ssd.head import Head
from rsfast.models.yolo import STRIDES
from rsfast.nn import EMA, MHSA, PFEM, SAM, BoxLoss, ConvBNAct
from rsfast.ops.attention.reference import merge_heads, unpack
from rsfast.ops.box_loss.options import options_of, title_of
from rsfast.ops.box_loss.reference import box_loss
from rsfast.ops.detection_loss.predictions import BINS, BOX_WIDTH, Level
from rsfast.ops.ema.reference import ema
from rsfast.ops.mosaic import padded_bands
from rsfast.ops.pfem.reference import pfem_gate

Shape = tuple[int, ...]

CLASSES = 20
FORMATS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


def laid_out(t: Tensor, layout: str) -> Tensor:
    return t.contiguous(memory_format=FORMATS[layout]) if t.dim() == 4 else t


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    module: Callable[[], nn.Module]
    inputs: Callable[[], list[Tensor]]  # those that need a gradient say so
    # (module, *inputs) -> output, with no rsfast call in it. None runs the reference back end.
    plain: Callable[..., Any] | None = None
    cpu_target: float | None = None  # speed-ups of forward plus backward: float32 on a CPU,
    gpu_target: float | None = None  # and 16 bits on a GPU
    folds: bool = False  # whether rsfast runs it through for_inference

    @property
    def title(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.shape))}"


def _maps(shape: Shape, count: int = 1) -> list[Tensor]:
    return [torch.randn(shape, requires_grad=True) for _ in range(count)]


def _boxes(count: int, extent: float) -> Tensor:
    corner = torch.rand(count, 2) * extent * 0.8
    return torch.cat([corner, corner + (0.02 + torch.rand(count, 2) * 0.18) * extent], dim=1)


def ema_case(shape: Shape, factor: int = 32, **targets: Any) -> Case:
    def plain(m: EMA, x: Tensor) -> Tensor:
        return ema(x, m.groups, m.gn, m.conv1x1, m.conv3x3)

    name = "EMA" if factor == 32 else f"EMA, factor {factor},"
    module = partial(EMA, shape[1], factor=factor)
    return Case(name, shape, module, partial(_maps, shape), plain, **targets)


def mhsa_case(shape: Shape, **targets: Any) -> Case:
    def plain(m: MHSA, x: Tensor) -> Tensor:
        q, k, v = unpack(m.qkv(x.flatten(2).transpose(1, 2)), m.heads, x.shape[1])
        y = m.proj(merge_heads(F.scaled_dot_product_attention(q, k, v)))
        return y.transpose(1, 2).reshape(x.shape)

    return Case("MHSA", shape, partial(MHSA, shape[1]), partial(_maps, shape), plain, **targets)


def sam_case(shape: Shape) -> Case:
    def plain(m: SAM, x: Tensor) -> Tensor:
        q, k = m.query_key(x).flatten(2).chunk(2, dim=1)
        v = m.value5x5(m.value3x3(m.value(x))).flatten(2)
        return x + m.gamma * ((q.mT @ k).softmax(2) @ v.mT).mT.reshape(x.shape)

    return Case("SAM", shape, partial(SAM, shape[1]), partial(_maps, shape), plain)


class PfemGate(nn.Module):
    """PFEM without its two convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        block = PFEM(channels)
        self.bn_gate, self.bn1x1, self.bn3x3 = block.bn_gate, block.bn1x1, block.bn3x3
        self.gate = block.gate

    def forward(self, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return ops.pfem_gate(x, first, second, (self.bn_gate, self.bn1x1, self.bn3x3), self.gate)


def _plain_gate(m: PFEM | PfemGate, *maps: Tensor) -> Tensor:
    return pfem_gate(maps, (m.bn_gate, m.bn1x1, m.bn3x3), m.gate)


def pfem_case(shape: Shape, **targets: Any) -> Case:
    def plain(m: PFEM, x: Tensor) -> Tensor:
        return _plain_gate(m, x, m.conv1x1(x), m.conv3x3(x))

    return Case("PFEM", shape, partial(PFEM, shape[1]), partial(_maps, shape), plain, **targets)


def pfem_gate_case(shape: Shape, **targets: Any) -> Case:
    module = partial(PfemGate, shape[1])
    return Case("PFEM gate", shape, module, partial(_maps, shape, 3), _plain_gate, **targets)


def box_loss_case(kind: str, pairs: int, **targets: Any) -> Case:
    def inputs() -> list[Tensor]:
        target = _boxes(pairs, 640)
        return [(target + 3 * torch.randn(pairs, 4)).requires_grad_(), target]

    def plain(m: BoxLoss, pred: Tensor, target: Tensor) -> Tensor:
        return box_loss(pred, target, m.running_mean, *options_of(kind)).mean()

    return Case(title_of(kind), (pairs, 4), partial(BoxLoss, kind), inputs, plain, **targets)


focal_ciou_case = partial(box_loss_case, "focal-ciou")


def plain_block(m: ConvBNAct, x: Tensor) -> Tensor:
    return F.silu(m.bn(m.conv(x)), inplace=True)


def block_case(shape: Shape, out_channels: int, size: int, stride: int = 1) -> Case:
    name = f"ConvBNAct {size}x{size}{f'/{stride}' * (stride > 1)} to {out_channels},"
    module = partial(ConvBNAct, shape[1], out_channels, size, stride)
    return Case(name, shape, module, partial(_maps, shape), plain_block)


def _targets(batch: int, boxes: int, imgsz: int, classes: int) -> Tensor:
    count = boxes * batch
    indices = torch.stack([torch.arange(count) // boxes, torch.randint(classes, (count,))], dim=1)
    return torch.cat([indices, _boxes(count, imgsz)], dim=1)


class DetectionLoss(nn.Module):
    """Of a head's logits, against fixed targets."""

    targets: Tensor

    def __init__(self, targets: Tensor, levels: list[Level], gamma: float = 0.0) -> None:
        super().__init__()
        self.levels, self.gamma = levels, gamma
        self.register_buffer("targets", targets, persistent=False)

    def forward(self, box_logits: Tensor, class_logits: Tensor) -> Tensor:
        return ops.detection_loss(box_logits, class_logits, self.levels, self.targets, self.gamma)


def detection_loss_case(batch: int, boxes: int, imgsz: int, classes: int = CLASSES) -> Case:
    levels = [Level(stride, imgsz // stride, imgsz // stride) for stride in STRIDES[1:]]
    cells = (batch, sum(level.height * level.width for level in levels))

    def inputs() -> list[Tensor]:
        near = -0.5 * torch.arange(BINS).repeat(4)  # boxes of a trained model's sizes
        logits = torch.randn(*cells, BOX_WIDTH) + near, torch.randn(*cells, classes) - 4
        return [t.requires_grad_() for t in logits]

    return Case(
        "Detection loss",
        (batch, boxes),
        lambda: DetectionLoss(_targets(batch, boxes, imgsz, classes), levels),
        inputs,
    )


class MultiboxLoss(nn.Module):
    """Of a head's offsets and logits, against fixed targets."""

    targets: Tensor
    priors: Tensor

    def __init__(
        self, targets: Tensor, priors: Tensor, gamma: float, negatives: int | None
    ) -> None:
        super().__init__()
        self.gamma, self.negatives = gamma, negatives
        self.register_buffer("targets", targets, persistent=False)
        self.register_buffer("priors", priors, persistent=False)

    def forward(self, offsets: Tensor, class_logits: Tensor) -> Tensor:
        return ops.multibox_loss(
            offsets, class_logits, self.priors, self.targets, self.gamma, self.negatives
        )


def multibox_loss_case(batch: int, boxes: int, classes: int = CLASSES, *, focal: bool) -> Case:
    """FESSD's loss or SSD's, on the 8,732 priors of a 300 px image."""
    maps = [(side, side) for side in (38, 19, 10, 5, 3, 1)]
    with torch.random.fork_rng(devices=[]):
        priors = Head([1] * len(maps), 1).priors(maps, torch.float32)

    def module() -> MultiboxLoss:
        options = (FOCAL_GAMMA, None) if focal else (0.0, NEGATIVES_A_MATCH)
        return MultiboxLoss(_targets(batch, boxes, 300, classes), priors, *options)

    def inputs() -> list[Tensor]:
        return [torch.randn(batch, len(priors), n, requires_grad=True) for n in (4, 1 + classes)]

    return Case(f"Multibox loss, {'focal' if focal else 'mined'},", (batch, boxes), module, inputs)


class Mosaics(nn.Module):
    """Of random images, in the dtype of the colour factors that it is given."""

    pool: Tensor
    patches: Tensor

    def __init__(self, batch: int, bands: int, size: int) -> None:
        super().__init__()
        self.shape, area = (bands, size, size), size * size
        sources = [Source(i, (size, size // 2 + i), np.zeros((0, 5))) for i in range(4)]
        patches = plan_mosaics(
            sources * (batch * CANDIDATES // 4), size, np.random.default_rng(0)
        ).patches
        pool = torch.randint(256, (4, area, padded_bands(bands)), dtype=torch.uint8)
        self.register_buffer("pool", pool, persistent=False)
        self.register_buffer("patches", torch.from_numpy(patches), persistent=False)

    def forward(self, colours: Tensor) -> Tensor:
        return ops.mosaic(self.pool, self.patches, colours, self.shape, 114, colours.dtype)


def mosaic_case(batch: int, bands: int, size: int) -> Case:
    module = partial(Mosaics, batch, bands, size)
    return Case("Mosaic", (batch, bands, size, size), module, lambda: [0.5 + torch.rand(batch, 2)])


def model_case(
    name: str,
    batch: int,
    imgsz: int | tuple[int, int] | None,
    *,
    with_targets: bool,
    backbone: str | None = None,
    classes: int = CLASSES,
) -> Case:
    """With targets, 30 boxes an image, a detector gives its loss. Without, it is folded."""
    model = partial(create_model, name, classes, backbone=backbone)
    with torch.device("meta"):
        size = imgsz or model().IMGSZ
    shape = (batch, 3, *((size, size) if isinstance(size, int) else size))

    def inputs() -> list[Tensor]:
        images = torch.rand(shape)
        return [images, _targets(batch, 30, min(shape[2:]), classes)] if with_targets else [images]

    title = f"{name} on {backbone}," if backbone else name
    return Case(title, shape, model, inputs, folds=not with_targets)


TARGET_CASES = [
    ema_case((16, 256, 20, 20), cpu_target=8, gpu_target=3),
    ema_case((16, 64, 80, 80), factor=8, cpu_target=8, gpu_target=3),
    mhsa_case((16, 256, 20, 20), cpu_target=1.5, gpu_target=1.1),
    pfem_case((16, 32, 80, 80), cpu_target=1.4, gpu_target=1.5),
    pfem_gate_case((16, 32, 80, 80), cpu_target=3, gpu_target=2),
    focal_ciou_case(2_000, cpu_target=2, gpu_target=2),
    focal_ciou_case(200_000, cpu_target=5, gpu_target=2),
]

# Batch 1, odd sizes and other widths. None may be slower than eager PyTorch.
OTHER_CASES = [
    *map(ema_case, [(1, 256, 20, 20), (4, 256, 25, 25), (2, 256, 32, 32), (3, 96, 13, 37)]),
    ema_case((1, 64, 160, 160), factor=8),
    *map(mhsa_case, [(1, 256, 20, 20), (4, 256, 25, 25), (2, 256, 32, 32), (3, 96, 13, 37)]),
    *map(pfem_case, [(1, 128, 20, 20), (4, 128, 25, 25), (2, 64, 32, 32), (3, 24, 13, 37)]),
    pfem_case((1, 32, 160, 160)),
    *map(sam_case, [(1, 512, 38, 38), (8, 128, 38, 38), (2, 64, 64, 64), (3, 96, 13, 37)]),
    *map(focal_ciou_case, [1, 37, 30_001]),
    *(box_loss_case(kind, 2_000) for kind in ("giou", "diou", "siou", "wiou-v2", "wiou-v3")),
    block_case((1, 64, 40, 40), 64, 3),
    block_case((2, 48, 37, 53), 96, 3, 2),
    block_case((4, 320, 13, 13), 160, 1),
    block_case((3, 24, 100, 76), 24, 3),
]
