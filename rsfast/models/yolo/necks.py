"""The hosts' necks. Each takes the backbone's maps, and gives one for each of its `widths`.

With `pfem`, RS-FeatFuseNet's improved C2f stands in the place of their blocks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from rsfast.nn import C2f, ConvBNAct
from rsfast.ops.concatenation import upsample_onto

_improved = partial(C2f, pfem=True)
LEVELS = ("finest", "fine", "middle", "coarse")
LATERALS = {"middle": "lateral", "fine": "lateral_fine"}


class PathNeck(nn.Module):
    """Mixes maps from coarse to fine, then from fine to coarse. YOLOv8's by default.

    If it `narrows`, as YOLOv5's does, a 1x1 block comes before each upsampling.
    """

    def __init__(
        self,
        inputs: Sequence[int],
        pfem: bool,
        widths: Sequence[int],
        block: Callable[[int, int], nn.Module] = C2f,
        halving: Callable[..., nn.Module] = ConvBNAct,
        narrows: bool = False,
    ) -> None:
        super().__init__()
        self.widths, self.levels, self.narrows = tuple(widths), LEVELS[-len(widths) :], narrows
        given, width = (
            dict(zip(LEVELS, inputs, strict=True)),
            dict(zip(self.levels, widths, strict=True)),
        )
        # A C2f that no head reads stays as it is, as in the paper's Table 1.
        lateral = _improved if pfem and block is not C2f else block
        final = _improved if pfem else block

        kept = {"coarse": given["coarse"]}  # the widths that the way back meets
        for coarser, level in pairwise(reversed(self.levels)):
            if narrows:
                self.add_module(f"narrow_{coarser}", ConvBNAct(kept[coarser], width[level]))
                kept[coarser] = width[level]
            kind = final if level == self.levels[0] else lateral
            self.add_module(self._top_down(level), kind(kept[coarser] + given[level], width[level]))
            kept[level] = width[level]
        for finer, level in pairwise(self.levels):
            self.add_module(f"halve_{finer}", halving(width[finer], width[finer], 3, 2))
            self.add_module(level, final(width[finer] + kept[level], width[level]))

    def _top_down(self, level: str) -> str:
        return level if level == self.levels[0] else LATERALS[level]

    def forward(self, given: Sequence[Tensor]) -> list[Tensor]:
        maps = dict(zip(LEVELS, given, strict=True))
        for coarser, level in pairwise(self.levels[::-1]):
            if self.narrows:
                maps[coarser] = getattr(self, f"narrow_{coarser}")(maps[coarser])
            joined = upsample_onto(maps[coarser], maps[level])
            maps[level] = getattr(self, self._top_down(level))(joined)
        for finer, level in pairwise(self.levels):
            halved = getattr(self, f"halve_{finer}")(maps[finer])
            maps[level] = getattr(self, level)(torch.cat([halved, maps[level]], dim=1))
        return [maps[level] for level in self.levels]


class TinyNeck(nn.Module):
    """YOLOv3-tiny's: the two coarsest maps, mixed from coarse to fine only."""

    def __init__(self, inputs: Sequence[int], pfem: bool) -> None:
        super().__init__()
        self.widths = (middle, coarse) = (256, 512)
        block = _improved if pfem else partial(ConvBNAct, kernel_size=3)
        self.lateral = ConvBNAct(inputs[-1], middle)
        self.coarse = block(middle, coarse)
        self.narrow_coarse = ConvBNAct(middle, middle // 2)
        self.middle = block(middle // 2 + inputs[-2], middle)

    def forward(self, given: Sequence[Tensor]) -> list[Tensor]:
        lateral = self.lateral(given[-1])
        coarse = self.coarse(lateral)
        return [self.middle(upsample_onto(self.narrow_coarse(lateral), given[-2])), coarse]
