"""rsfast check, bench and demo."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rsfast.cli.output import USUAL_IMGSZ, Backbone, Device, Json, print_json, print_table, tell


def check(device: Device = None, json: Json = False) -> None:
    """Compare each op with its float64 reference, and show the back end in use."""
    from rsfast.diagnostics.accuracy import check_ops
    from rsfast.diagnostics.machine import describe_machine
    from rsfast.ops.devices import resolve_device

    where = resolve_device(device)
    machine, checks = describe_machine(where), list(check_ops(where))
    passed = all(c.passed for c in checks)
    if json:
        rows = [{**asdict(c), "passed": c.passed} for c in checks]
        print_json({**machine, "passed": passed, "checks": rows})
    else:
        _print_machine(machine)
        print_table(
            ["Op", "Dtype", "Error", "Eager's", "Limit", ""],
            [
                (
                    c.op,
                    c.dtype,
                    *(f"{e:.1e}" for e in (c.worst.fused, c.worst.eager, c.worst.limit)),
                    "ok" if c.passed else "FAILED",
                )
                for c in checks
            ],
            text_columns=2,
        )
        print("Relative error of the output, gradient or running statistic nearest its limit.")
    if not passed:
        raise typer.Exit(1)


def bench(
    model: Annotated[
        str | None, Argument(help="A detector's name.", show_default="the ops")
    ] = None,
    batch: Annotated[int, Option(min=1, help="Of a detector's training step.")] = 8,
    imgsz: Annotated[
        int | None, Option(min=64, help="Of a detector's images.", show_default=USUAL_IMGSZ)
    ] = None,
    backbone: Backbone = None,
    precision: Annotated[
        str | None,
        Option(
            help="float32, bfloat16 or float16.", show_default="float32 on a CPU, float16 on a GPU"
        ),
    ] = None,
    compiled: Annotated[bool, Option("--compile", help="Race torch.compile too.")] = False,
    seconds: Annotated[float, Option(min=0, help="Roughly how long to time each row.")] = 2.0,
    device: Device = None,
    json: Json = False,
) -> None:
    """Time the ops or a detector, fused beside plain PyTorch."""
    from rsfast.diagnostics.machine import describe_machine
    from rsfast.diagnostics.speed import compare, plan
    from rsfast.ops.devices import resolve_device

    where = resolve_device(device)
    precision = precision or ("float16" if where.type == "cuda" else "float32")
    machine, found = {**describe_machine(where), "precision": precision}, []
    for case, setting in plan(model, backbone, batch, imgsz, where, precision):
        tell(f"Timing {case.title}")
        found.append(compare(case, setting, compiled=compiled, seconds=seconds))
    if json:
        print_json({**machine, "results": [{**asdict(c), "speed_up": c.speed_up()} for c in found]})
        return
    _print_machine(machine)
    rows = [
        (
            c.title,
            "step" if c.training else "inference",
            f"{c.fused_ms['channels-last']:.3f}",
            f"{c.peer_ms[c.fastest_peer]:.3f}",
            f"{c.speed_up():.2f}x",
            f"{c.fused_saved_mb:.1f} / {c.eager_saved_mb:.1f}" if c.training else "",
        )
        for c in found
    ]
    print_table(["Case", "Work", "Fused ms", "PyTorch ms", "Gain", "Kept MB"], rows, text_columns=2)
    peers = "eager in either memory format" + (" and torch.compile" if compiled else "")
    print(f"A step is forward plus backward. PyTorch is the fastest of {peers}.")
    print("Kept: memory saved for the backward pass, fused / eager.")


def demo(device: Device = None) -> None:
    """Check and time the ops, then train on generated scenes and draw what is found."""
    from rsfast.diagnostics.demo import train_on_scenes
    from rsfast.evaluation.report import PREDICTIONS
    from rsfast.files import new_folder
    from rsfast.ops.devices import resolve_device

    check(device)
    bench(seconds=1.0, device=device)
    where = resolve_device(device)
    result = train_on_scenes(new_folder(Path("runs", "demo")), where)
    print(
        f"Held-out scenes: mAP50 {result.metrics.map50:.3f}, mAP50-95 {result.metrics.map50_95:.3f}"
    )
    print(f"Picture: {result.folder / PREDICTIONS}")


def _print_machine(machine: dict[str, str]) -> None:
    print("; ".join(f"{key}: {value}" for key, value in machine.items()))
