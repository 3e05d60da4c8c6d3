"""Puts the fused forms of a model's blocks in place, and takes them out again."""

from collections.abc import Iterator
from importlib import import_module
from itertools import product
from typing import Any

import torch
from torch import nn

from rsfast.integrations import norms
from rsfast.integrations.assumptions import Assumptions
from rsfast.integrations.chains import Confirmed
from rsfast.integrations.fusion import Fusion, choosing_forward
from rsfast.integrations.norm_blocks import fuse_norms
from rsfast.integrations.overrides import can_override, override, revert
from rsfast.integrations.pasted_ema import fuse_ema, resembles_ema
from rsfast.integrations.report import PassedOver, Report
from rsfast.integrations.tracing import Situation, Trace, holds_a_norm

_FUSED_ALREADY = ("rsfast.nn.", "rsfast.models.")


def accelerate(model: nn.Module) -> Report:
    """Fuse a model's batch norm blocks and pasted EMA modules, in place. `restore` undoes it.

    Parameters, buffers and hooks stay as they are. A block that is changed afterwards runs its own
    code, until this is called again. An Ultralytics model also gets the fused loss.
    """
    restore(model)
    report, readable, confirmed = Report(), dict[Any, Any](), Confirmed()
    for name, block in _blocks(model, report):
        try:
            fusions = _fusions(block, readable, confirmed)
        except PassedOver as reason:
            if resembles_ema(block) or _calls_a_norm(block):
                report.passed_over[name] = str(reason)
            continue
        if fusions:
            override(block, forward=choosing_forward(block.__class__.forward, fusions))
            report.fused[name] = fusions[0].description
    bases = {base for kind in {type(m) for m in model.modules()} for base in kind.__mro__}
    if any(base.__module__.startswith("ultralytics.") for base in bases):
        import_module("rsfast.integrations.ultralytics.models").accelerate_training(model, report)
    return report


def restore(model: nn.Module) -> None:
    """Undo `accelerate`, on the model that it was given or on a deep copy."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module, not a {type(model).__name__}.")
    for module in model.modules():
        for target in (module, *vars(module).values()):  # such as a loss
            revert(target)


def _blocks(model: nn.Module, report: Report) -> Iterator[tuple[str, nn.Module]]:
    """Those worth a trace. The report is told of the layers that no trace could help."""
    closed = set[nn.Module]()
    for name, module in model.named_modules():
        if module in closed:
            continue
        reason = None
        if module.__class__.__module__.startswith(_FUSED_ALREADY):
            reason = "it is one of rsfast's modules, and fused already"
        elif isinstance(module, torch.jit.ScriptModule):
            reason = "it is TorchScript"
        elif isinstance(module, norms.NORMS):
            reason = norms.obstacle(module) if name else "only a norm inside a block is fused"
        elif resembles_ema(module) or (holds_a_norm(module) and not _is_container(module)):
            yield name, module
        if reason:
            report.passed_over[name] = reason
            closed.update(module.modules())


def _is_container(module: nn.Module) -> bool:
    return module.__class__.forward is nn.Module.forward


def _calls_a_norm(block: nn.Module) -> bool:
    return any(
        isinstance(layer, norms.NORMS) or (_is_container(layer) and _calls_a_norm(layer))
        for layer in block.children()
    )


def _fusions(block: nn.Module, readable: dict[Any, Any], confirmed: Confirmed) -> list[Fusion]:
    """Each mode and each type of device has its own, if the forward asks which it has."""
    if "forward" in vars(block):
        raise PassedOver("its forward was replaced")
    if not can_override(block):
        raise PassedOver("its class has its own way to be copied")
    fusions, is_ema = [], resembles_ema(block) and not holds_a_norm(block)
    covered: list[Assumptions] = []
    for training, device in product((True, False), ("cpu", "cuda")):
        if any(a.training in (None, training) and a.device in (None, device) for a in covered):
            continue
        trace = Trace(block, Situation(training, device), readable)
        fusions += fuse_ema(trace) if is_ema else fuse_norms(trace, confirmed)
        covered.append(trace.assumptions)
    return fusions
