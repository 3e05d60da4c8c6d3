"""Drop-in modules. Each holds parameters and calls rsfast.ops."""

from rsfast.nn.attention import EMA, ESHA, MHSA
from rsfast.nn.blocks import SPPF, Bottleneck, C2f, ConvBNAct
from rsfast.nn.loss import FocalCIoULoss
from rsfast.nn.pfem import PFEM

__all__ = [
    "EMA",
    "ESHA",
    "MHSA",
    "PFEM",
    "SPPF",
    "Bottleneck",
    "C2f",
    "ConvBNAct",
    "FocalCIoULoss",
]
