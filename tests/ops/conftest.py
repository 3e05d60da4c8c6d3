import importlib

import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import without_tf32
from rsfast.ops import kernels
from rsfast.ops.operator import Operator
from tests.ops.helpers import force_convolution_kernels, force_norm_kernels

GPU = "cuda" if torch.cuda.is_available() else kernels.INTERPRETER
# The two sets for AVX-512 differ in two functions, so a machine that has both takes one by default.
SETS = [
    pytest.param(name, marks=[pytest.mark.slow] * (f"{name}bf16" in kernels.instruction_sets()))
    for name in kernels.instruction_sets()
]


@pytest.fixture(autouse=True)
def _no_tf32():
    with without_tf32():
        yield


@pytest.fixture
def launches(monkeypatch):
    """The names of the operators that ran."""
    names, call = [], Operator.__call__
    monkeypatch.setattr(
        Operator, "__call__", lambda op, *a: (names.append(op.name), call(op, *a))[1]
    )
    return names


@pytest.fixture
def always_kernels(monkeypatch):
    """Shapes that PyTorch's libraries would take go to the kernels too."""
    attention = importlib.import_module("rsfast.ops.attention")
    monkeypatch.setattr(attention, "_sdpa_is_better", lambda *_: False)
    force_norm_kernels(monkeypatch)
    force_convolution_kernels(monkeypatch)


def on_kernels(name, launches):
    # Deterministic mode fills fresh tensors with NaN, so an element that no kernel wrote shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with (
            rsfast.use_backend("fused"),
            kernels.use_instruction_set("" if name == "cuda" else name),
        ):
            yield torch.device("cuda" if name == "cuda" else "cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    assert launches, "no kernel ran"


def patch_the_language_once_a_launch(monkeypatch):
    """The interpreter does it anew at each call of a device function, in most of its time."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", afresh)


@pytest.fixture(params=[*SETS, GPU])
def device(request, launches, always_kernels, monkeypatch):
    """Runs a test on each instruction set, then on the GPU or in Triton's interpreter."""
    if request.param == kernels.INTERPRETER:
        patch_the_language_once_a_launch(monkeypatch)
    yield from on_kernels(request.param, launches)


@pytest.fixture(params=[*SETS, *(["cuda"] if GPU == "cuda" else [])])
def native_device(request, launches, always_kernels):
    """The same without the interpreter, for large inputs and for ops that have no Triton kernel."""
    yield from on_kernels(request.param, launches)


@pytest.fixture(params=["cpu", *(["cuda"] if GPU == "cuda" else [])])
def any_device(request, always_kernels):
    """For what does not depend on the instruction set."""
    return torch.device(request.param)
