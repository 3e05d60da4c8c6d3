"""The box losses' names, and the options that go with each."""

import math
from typing import NamedTuple

FORMULAS = ("iou", "giou", "diou", "ciou", "siou", "wiou-v2", "wiou-v3")  # as in box_loss.h
BOX_LOSSES = (*FORMULAS, "focal-ciou")
WISE = ("wiou-v2", "wiou-v3")  # these weigh a pair against the mean of 1 - IoU
MOMENTUM = 0.01  # of that mean
_USUAL_GAMMA = {"focal-ciou": 0.5, "wiou-v2": 0.5}


class Options(NamedTuple):
    """As the kernels and the reference take them."""

    formula: str
    gamma: float
    hard: bool


def options_of(kind: str, gamma: float | None = None, focus: str = "hard") -> Options:
    if kind not in BOX_LOSSES:
        raise ValueError(f"The box loss must be one of {', '.join(BOX_LOSSES)}, not {kind!r}.")
    if gamma is None:
        gamma = _USUAL_GAMMA.get(kind, 0.0)
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, not {gamma}.")
    if focus not in ("hard", "easy"):
        raise ValueError(f'focus must be "hard" or "easy", not {focus!r}.')
    if kind == "wiou-v3" and gamma:
        raise ValueError("wiou-v3 has a weight of its own, and takes no gamma.")
    if kind in WISE and focus == "easy":
        raise ValueError(f'{kind} has a weight of its own, and takes no focus="easy".')
    return Options("ciou" if kind == "focal-ciou" else kind, gamma, focus == "hard")


def title_of(kind: str) -> str:
    """As the papers write it."""
    return kind.title().replace("iou", "IoU").replace("Iou", "IoU").replace("-V", " v")


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", not {reduction!r}.')
