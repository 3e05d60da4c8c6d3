"""The fused ops. Each checks its arguments, then runs its CPU kernel, GPU kernel or reference."""

from rsfast.ops.attention import attention, self_attention
from rsfast.ops.backend import BackendError, use_backend
from rsfast.ops.box_loss import box_loss, focal_ciou_loss
from rsfast.ops.convolution import convolution
from rsfast.ops.detection_loss import detection_loss
from rsfast.ops.ema import ema
from rsfast.ops.mosaic import mosaic
from rsfast.ops.multibox_loss import multibox_loss
from rsfast.ops.nms import nms
from rsfast.ops.norm_act import norm_act
from rsfast.ops.pfem import pfem_branches, pfem_gate

__all__ = [
    "BackendError",
    "attention",
    "box_loss",
    "convolution",
    "detection_loss",
    "ema",
    "focal_ciou_loss",
    "mosaic",
    "multibox_loss",
    "nms",
    "norm_act",
    "pfem_branches",
    "pfem_gate",
    "self_attention",
    "use_backend",
]
