"""Compiles what the Triton launchers really ask for, with no GPU, and prints the results as JSON.

It runs as a program of its own, since Triton cannot both interpret and compile in one process.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import rsfast
from rsfast.diagnostics.cases import FORMATS, PfemGate, laid_out
from rsfast.nn import EMA
from rsfast.ops import attention, kernels, norm_act
from rsfast.ops.devices import DTYPES
from rsfast.ops.folded import Addends, Filter, Footprint, Gate, launchers
from rsfast.ops.triton_common import probe


def step(call, *inputs):
    inputs = [t.requires_grad_() for t in inputs]
    y = call(*inputs)
    torch.autograd.grad(y, inputs, torch.empty_like(y))


def run_ema(shape, factor, dtype, layout):
    module = EMA(shape[1], factor=factor).to(memory_format=FORMATS[layout])
    step(module, laid_out(torch.empty(shape, dtype=dtype), layout))


def run_gate(shape, dtype, layout, training=True):
    maps = (laid_out(torch.empty(shape, dtype=dtype), layout) for _ in range(3))
    step(PfemGate(shape[1]).train(training), *maps)


def run_norm(shape, dtype, layout, training=True, residual=False, **options):
    norm = torch.nn.BatchNorm2d(shape[1]).train(training)
    maps = (laid_out(torch.empty(shape, dtype=dtype), layout) for _ in range(1 + residual))
    step(lambda x, *rest: norm_act(x, norm, *rest, **options), *maps)


def run_attention(tokens, heads, keys, values, dtype):
    qkv = torch.empty(2, tokens, heads * (2 * keys + values), dtype=dtype)
    step(partial(attention, heads=heads, value_channels=heads * values), qkv)


def model_shapes(dtype, layouts=tuple(FORMATS)):
    """With float32 weights, as autocast leaves them."""
    with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
        for layout in layouts:
            run_ema((2, 256, 20, 20), 32, dtype, layout)
            run_ema((2, 64, 80, 80), 8, dtype, layout)
            for channels, side in [(32, 80), (64, 40), (128, 20)]:
                run_gate((2, channels, side, side), dtype, layout)
            run_norm((2, 16, 160, 160), dtype, layout, residual=True)
            run_norm((2, 256, 20, 20), dtype, layout)
        run_gate((2, 32, 80, 80), dtype, "channels-last", training=False)
        run_norm((2, 64, 40, 40), dtype, "channels-last", training=False, residual=True)
        resnet = {"residual": True, "residual_first": True, "activation": "relu"}
        run_norm((2, 64, 56, 56), dtype, "channels-last", **resnet)
        for activation in ("relu6", "leaky_relu", "hardswish"):
            run_norm((2, 96, 56, 56), dtype, "NCHW", activation=activation)
        run_attention(400, 4, 64, 64, dtype)
        run_attention(1444, 1, 64, 512, dtype)
        run_attention(1444, 1, 16, 128, dtype)  # SAM on ResNet-18
        run_attention(400, 4, 128, 128, dtype)  # ESHA at 512 channels
        run_ema((2, 512, 20, 20), 32, dtype, "channels-last")


usual_shapes = partial(model_shapes, layouts=["channels-last"])


def folded_model(dtype):
    folded = rsfast.for_inference(rsfast.create_model("rs-featfusenet"), dtype)
    folded(torch.empty(1, 3, 640, 640))
    folded(torch.empty(8, 3, 640, 640))


def folded_layers(dtype):
    """One launch of each kind."""
    for inputs, outputs, side, groups in [(3, 16, 64, 1), (128, 128, 200, 1), (24, 24, 9, 24)]:
        x, y = (
            torch.empty(1, side, side, n, dtype=dtype).permute(0, 3, 1, 2)
            for n in (inputs, outputs)
        )
        weights = torch.empty(outputs, inputs // groups, 3, 3), torch.empty(outputs)
        filter, gains = (
            Filter(*weights, Footprint(3, 3, 1, 1, 1), groups, "silu", dtype),
            torch.empty(1, outputs),
        )
        launchers(x).convolve(x, filter, Addends(y, gains, y), None, y)
    launchers(x).max_pool(x, Footprint(5, 5, 1, 2, 2), y)
    launchers(x).gate_gains(x, Gate(*[gains] * 4), gains)


def unusual_shapes(dtype):
    """Triton turns an argument of 1 into a constant, which the interpreter does not."""
    probe[(1,)]()
    with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
        for shape, factor in [((1, 1, 1, 1), 1), ((1, 6, 1, 9), 2), ((1, 288, 9, 1), 1)]:
            run_ema(shape, factor, dtype, "NCHW")
        run_gate((2, 1, 1, 1), dtype, "NCHW")
        run_gate((1, 24, 3, 5), dtype, "channels-last")
        run_norm((2, 1, 1, 1), dtype, "NCHW")
        run_norm((1, 20, 3, 5), dtype, "channels-last", residual=True)
        for keys, values in [(1, 1), (20, 150), (256, 256)]:
            run_attention(1, 1, keys, values, dtype)
        torch.set_float32_matmul_precision("high")
        run_attention(400, 4, 64, 64, dtype)


def fifty_sizes(dtype):
    for side in range(7, 57):
        for layout in FORMATS:
            run_ema((2, 256, side, side + 3), 32, dtype, layout)
            run_gate((2, 32, side, side + 3), dtype, layout)
            run_norm((2, 32, side, side + 3), dtype, layout)
        run_attention(side * (side + 3), 4, 64, 64, dtype)


def parameter_sizes(kernel):
    """In bytes, by its PTX."""
    entry = kernel.asm["ptx"].split(".entry")[1].split(")")[0]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.\D(\d+)", entry)]


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": kernel.src.fn.module.removeprefix("rsfast.ops.") + "." + kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "stack": stack,
        "tf32": "tf32" in kernel.asm["ptx"],
    }


@contextmanager
def pretending(capability):
    """CPU tensors go to the Triton launchers, which compile for this GPU."""
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    importlib.import_module("rsfast.ops.attention")._sdpa_is_better = lambda *_: False
    with rsfast.use_backend("fused"), kernels.use_instruction_set(kernels.INTERPRETER):
        yield


def main(job, capability, dtype):
    compiled, keys, run = {}, {}, JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        if (kernel := run(function, *arguments, warmup=True, **options)) is not None:
            compiled[kernel.hash] = kernel

    def note_key(*, key, fn, **_):
        keys.setdefault(f"{fn.module}.{fn.name}", set()).add(key)
        return True  # which skips the compilation

    JITFunction.run = compile_only
    if job == "fifty_sizes":
        triton.knobs.runtime.jit_cache_hook = note_key
    with pretending(capability):
        globals()[job](DTYPES[dtype])
    print(
        json.dumps(
            {name: len(k) for name, k in keys.items()} or list(map(resources, compiled.values()))
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
