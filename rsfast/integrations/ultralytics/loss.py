"""Runs Ultralytics' detection loss on the fused op, once a probe shows that the two agree."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from ultralytics.utils.loss import v8DetectionLoss

from rsfast import ops
from rsfast.integrations.overrides import override
from rsfast.integrations.probe import agree, probing
from rsfast.integrations.report import PassedOver
from rsfast.integrations.ultralytics.probe_batches import PROBES, Probe
from rsfast.ops.box_loss.options import WISE, options_of, title_of
from rsfast.ops.checks import is_altered
from rsfast.ops.detection_loss import LEVEL_COUNTS
from rsfast.ops.detection_loss.predictions import BINS
from rsfast.ops.detection_loss.reference import GAINS

_ASSIGNER_SETTINGS = ("alpha", "beta", "eps", "reg_max", "stride", "stride_val", "topk", "topk2")
# What the tested releases keep in the loss, its assigner and its box loss. Anything more may be a
# schedule or a running value, which one probe would not show.
_KNOWN_STATE = (
    {
        *("assigner", "bbox_loss", "bce", "class_weights", "device", "hyp", "loss_names"),
        *("nc", "no", "proj", "reg_max", "stride", "use_dfl"),
    },
    {"anc_strides", "bs", "n_max_boxes", "num_classes", "training", *_ASSIGNER_SETTINGS},
    {"training"},
)


class Rules(NamedTuple):
    """Of the installed release's assignment."""

    strides: list[int]
    lifts_thin_boxes: bool


@dataclass(frozen=True)
class BoxLoss:
    """As a model file chooses it."""

    KEYS: ClassVar = ("box_loss", "gamma", "focus")

    # A file's gamma is for these alone, so that choosing another loss gives its plain form.
    TUNABLE: ClassVar = ("focal-ciou", "wiou-v2")

    kind: str = "ciou"
    gamma: float = 0.0
    focus: str = "hard"

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        kind, gamma, focus = settings.get("box_loss", "ciou"), 0.0, "hard"
        if kind in cls.TUNABLE:
            gamma, focus = float(settings.get("gamma", 0.5)), settings.get("focus", focus)
        options_of(kind, gamma, focus)
        return cls(kind, gamma, focus) if gamma or kind != "focal-ciou" else cls()

    def __str__(self) -> str:
        weight = f" (gamma {self.gamma:g}, {self.focus})" if self.gamma else ""
        return title_of(self.kind) + weight

    def insist(self, obstacle: str) -> None:
        """Call this before Ultralytics' own loss stands in, which has only CIoU."""
        if self.kind != "ciou":
            raise RuntimeError(
                f"{title_of(self.kind)} needs the fused loss, but {obstacle}. Set box_loss to ciou."
            )


def fuse_loss(criterion: Any, box_loss: BoxLoss) -> None:
    """In place. It stays an instance of Ultralytics' class, and is pickled as one."""
    rules, confirmed = _confirm(criterion)
    with torch.inference_mode(False):
        mean = torch.ones((), device=criterion.device) if box_loss.kind in WISE else None

    def call(self: Any, predictions: Any, batch: dict[str, Any]) -> Any:
        if _settings(self) == confirmed:
            return _fused(self, predictions, batch, rules, box_loss, mean)
        box_loss.insist("the loss was changed after it was fused")
        return self.__class__.__call__(self, predictions, batch)

    override(criterion, __call__=call)


def _settings(criterion: Any) -> list[Any]:
    """What a callback might change. The gains are read at each call."""
    assigner, bce = criterion.assigner, criterion.bce
    layers = [assigner, bce, *criterion.bbox_loss.modules()]
    weights = [getattr(criterion, "class_weights", None), bce.weight, bce.pos_weight]
    return [
        *((type(layer), is_altered(layer)) for layer in layers),
        *(vars(assigner).get(name) for name in _ASSIGNER_SETTINGS),
        *(weight is None for weight in weights),
        *vars(criterion),
    ]


def _fused(
    criterion: Any,
    predictions: Any,
    batch: dict[str, Any],
    rules: Rules,
    box_loss: BoxLoss,
    running_mean: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The three terms times the batch size, and the same without it for the log."""
    head = predictions[1] if isinstance(predictions, tuple) else predictions  # as in eval mode
    box_logits, class_logits = (head[name].mT.contiguous() for name in ("boxes", "scores"))
    levels = [
        (stride, *x.shape[2:]) for stride, x in zip(rules.strides, head["feats"], strict=True)
    ]
    stride, rows, columns = levels[0]

    boxes = batch["bboxes"].view(-1, 2, 2)  # centres and sizes, as shares of the image
    boxes = boxes * _constant((columns * stride, rows * stride), boxes.device)
    centres, halves = boxes[:, 0], boxes[:, 1].clamp(min=0) / 2
    labels = [batch[name].view(-1, 1).to(boxes.device) for name in ("batch_idx", "cls")]
    labels[1] = labels[1].where(centres.sum(1, keepdim=True) > 0, -1)  # it takes zeros as padding
    targets = torch.cat([*labels, centres - halves, centres + halves], dim=1)

    terms = ops.detection_loss(
        box_logits,
        class_logits,
        levels,
        targets,
        box_loss.gamma,
        box_loss.focus,
        box_loss=box_loss.kind,
        running_mean=running_mean,
        lift_thin_boxes=rules.lifts_thin_boxes,
    )
    gains = (criterion.hyp.box, criterion.hyp.cls, criterion.hyp.dfl)
    shares = tuple(gain / own for gain, own in zip(gains, GAINS, strict=True))
    terms = terms * _constant(shares, terms.device)
    logged, names = terms.detach(), getattr(criterion, "loss_names", None)
    return terms * len(box_logits), dict(zip(names, logged, strict=True)) if names else logged


@lru_cache(maxsize=64)
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept, since each copy to a GPU makes the host wait."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _confirm(criterion: Any) -> tuple[Rules, list[Any]]:
    """Returns the rules and the settings that the probe passed with."""
    if criterion.__class__ is not v8DetectionLoss:
        raise PassedOver(f"there is no kernel for {type(criterion).__name__}")
    if getattr(criterion, "class_weights", None) is not None:
        raise PassedOver("the kernel has no class weights")
    try:
        strides = [int(stride) for stride in criterion.stride]
        if criterion.reg_max != BINS or len(strides) not in LEVEL_COUNTS:
            raise PassedOver(f"the kernel takes {BINS} bins, and two to six levels")
        parts = (criterion, criterion.assigner, criterion.bbox_loss)
        unknown = {"update"} & set(dir(criterion))
        for part, known in zip(parts, _KNOWN_STATE, strict=True):
            unknown |= {name for name in vars(part) if name[0] != "_"} - known
        if unknown:
            raise PassedOver(f"this release's loss also has {', '.join(sorted(unknown))}")
        settings = _settings(criterion)
        for rules in (Rules(strides, True), Rules(strides, False)):
            if all(_agrees(criterion, rules, make) for make in PROBES):
                return rules, settings
    except PassedOver:
        raise
    except Exception as error:  # another release's code
        raise PassedOver(
            f"this release's loss has another interface ({type(error).__name__})"
        ) from None
    raise PassedOver("this release's loss gives other numbers on a probe batch")


def _agrees(criterion: Any, rules: Rules, make: Probe) -> bool:
    """In values and gradients, on the loss's own device."""
    device = criterion.device
    with probing(device):
        theirs = copy.deepcopy(criterion)
        settings = theirs.hyp if isinstance(theirs.hyp, dict) else vars(theirs.hyp)
        theirs.hyp = SimpleNamespace(**settings | {"box": 5.0, "cls": 0.7, "dfl": 2.0})
        head, batch = make(rules.strides, criterion.nc, device)
        results = []
        for terms, logged in (
            _fused(theirs, head, batch, rules, BoxLoss()),
            theirs.__class__.__call__(theirs, head, batch),
        ):
            gradients = torch.autograd.grad(
                terms.sum(), [head["boxes"], head["scores"]], materialize_grads=True
            )
            results.append(
                [
                    *terms.detach(),
                    *(logged.values() if isinstance(logged, dict) else logged),
                    *gradients,
                ]
            )
    return agree(results[0], results[1], 1e-4)
