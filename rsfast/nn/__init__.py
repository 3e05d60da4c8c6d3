"""Drop-in modules. Each holds parameters and calls rsfast.ops."""

from rsfast.nn.attention import EMA, ESHA, MHSA, SAM
from rsfast.nn.blocks import SPPF, Bottleneck, C2f, ConvBNAct
from rsfast.nn.enhancement import DFE, FPAM, SFE
from rsfast.nn.loss import BoxLoss, FocalCIoULoss
from rsfast.nn.pfem import PFEM

__all__ = [
    "DFE",
    "EMA",
    "ESHA",
    "FPAM",
    "MHSA",
    "PFEM",
    "SAM",
    "SFE",
    "SPPF",
    "Bottleneck",
    "BoxLoss",
    "C2f",
    "ConvBNAct",
    "FocalCIoULoss",
]
