"""The fused ops. Each checks its arguments, then runs its CPU kernel, GPU kernel or reference."""

from rsfast.ops.attention import attention, self_attention
from rsfast.ops.backend import BackendError, use_backend
from rsfast.ops.ema import ema
from rsfast.ops.focal_ciou import focal_ciou_loss
from rsfast.ops.nms import nms
from rsfast.ops.pfem import pfem_gate
from rsfast.ops.pfem.branches import pfem_branches

__all__ = [
    "BackendError",
    "attention",
    "ema",
    "focal_ciou_loss",
    "nms",
    "pfem_branches",
    "pfem_gate",
    "self_attention",
    "use_backend",
]
