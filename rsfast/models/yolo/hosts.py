"""Each host's backbone and neck."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rsfast.models.yolo import backbones
from rsfast.models.yolo.backbones import Backbone
from rsfast.models.yolo.blocks import C3, GhostConv, ghost_c3
from rsfast.models.yolo.necks import PathNeck, TinyNeck

NANO = (32, 64, 128, 256)  # the widths at strides 4, 8, 16 and 32
SMALL = tuple(2 * width for width in NANO)


@dataclass(frozen=True)
class Host:
    backbone: Callable[[int], Backbone]  # from the number of bands
    neck: Callable[[Sequence[int], bool], PathNeck | TinyNeck]  # from its widths, and PFEM or not
    pretrained: Callable[[int], Backbone] | None = None


def _yolov8(widths: Sequence[int], levels: int) -> Host:
    return Host(
        partial(backbones.darknet, widths=widths), partial(PathNeck, widths=widths[-levels:])
    )


HOSTS = {
    "yolov8n": _yolov8(NANO, 3),
    "yolov8s": _yolov8(SMALL, 3),
    "yolov8n-p2": _yolov8(NANO, 4),
    "yolov5n": Host(
        partial(backbones.darknet, widths=NANO, depths=(1, 2, 3, 1), block=C3, first_size=6),
        partial(PathNeck, widths=NANO[1:], block=C3, narrows=True),
    ),
    "yolov3-tiny": Host(backbones.tiny_darknet, TinyNeck),
    "ghostnet": Host(
        partial(backbones.darknet, widths=NANO, block=ghost_c3, halving=GhostConv),
        partial(PathNeck, widths=NANO[1:], block=ghost_c3, halving=GhostConv),
    ),
    "mobilenetv3": Host(
        backbones.mobilenetv3,
        partial(PathNeck, widths=NANO[1:]),
        partial(backbones.mobilenetv3, pretrained=True),
    ),
}
