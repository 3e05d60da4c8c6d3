import contextlib
import os
import subprocess
import sys

import pytest
import torch

import rsfast
from rsfast.nn import EMA
from rsfast.ops import BackendError, kernels
from rsfast.ops.backend import current_backend


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def test_the_choice_nests_and_ends(launches):
    module, x = EMA(8, factor=2), torch.randn(1, 8, 3, 3)
    with rsfast.use_backend("reference"):
        module(x)
        with rsfast.use_backend("auto"):
            module(x)
        module(x)
    assert launches == ["ema"]
    with pytest.raises(ValueError, match="'quick'"), rsfast.use_backend("quick"):
        pass
    assert current_backend() == "auto"


def test_float64_falls_back_silently_unless_fused(recwarn):
    module, x = EMA(8, factor=2).double(), torch.randn(1, 8, 3, 3).double()
    assert module(x).dtype is torch.float64
    assert not recwarn
    with rsfast.use_backend("fused"), pytest.raises(BackendError, match="float64"):
        module(x)


def test_without_the_extension_one_warning_names_the_cure():
    done = run_python(
        "import sys, torch, warnings; sys.modules['rsfast._native'] = None\n"
        "warnings.simplefilter('always'); import rsfast.nn as nn\n"
        "for module in (nn.ESHA(32), nn.PFEM(32)): print(module(torch.ones(2, 32, 20, 20)).shape)\n"
        "import rsfast\n"
        "with rsfast.use_backend('fused'): module(torch.ones(2, 32, 3, 3))"
    )
    assert done.stdout.count("[2, 32, 20, 20]") == 2
    assert done.stderr.count("UserWarning: rsfast's compiled extension did not load") == 1
    assert "pip install" in done.stderr
    assert "BackendError" in done.stderr.splitlines()[-1]


def test_without_triton_the_cause_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rsfast.ops.triton_common", None)
    assert "Install a CUDA build of torch" in kernels.missing.__wrapped__(
        torch.device("cuda"), "triton"
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a working driver")
def test_without_a_driver_the_cause_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    problem = kernels.missing.__wrapped__(torch.device("cuda"), "cuda")
    assert ("NVIDIA driver" if hasattr(kernels.extension(), "cuda") else "RSFAST_CUDA=1") in problem


def test_environment_variables_and_light_imports():
    done = run_python(
        "import sys, rsfast, rsfast.cli; assert 'torch' not in sys.modules\n"
        "import torch; before = set(sys.modules); import rsfast.nn\n"
        "print(sorted(m for m in set(sys.modules) - before if m.split('.')[0] in\n"
        "    ('triton', 'PIL', 'sympy', 'safetensors') or m == 'torch._dynamo'))\n"
        "print(rsfast.ops.backend.current_backend(), rsfast.ops.kernels.instruction_set())",
        RSFAST_BACKEND="reference",
        RSFAST_ISA="baseline",
    )
    assert done.stdout.splitlines() == ["[]", "reference baseline"], done.stderr


def test_importing_changes_no_process_wide_setting():
    done = run_python(
        "import importlib, os, pkgutil, torch, warnings\n"
        "def settings():\n"
        "    return (dict(os.environ), torch.get_num_threads(), torch.backends.cudnn.benchmark,\n"
        "        torch.get_float32_matmul_precision(), torch.get_rng_state().tolist(),\n"
        "        torch.are_deterministic_algorithms_enabled(), warnings.showwarning)\n"
        "def resident(): return int(open('/proc/self/statm').read().split()[1]) * 4096\n"
        "before = settings(); import rsfast\n"
        "for part in pkgutil.iter_modules(rsfast.__path__):\n"
        "    if part.ispkg: importlib.import_module(f'rsfast.{part.name}')\n"
        "block = torch.ones(2**26); held = resident(); del block\n"
        "print(settings() == before, held - resident() > 2**27)"
    )
    assert done.stdout == "True True\n", done.stderr


def test_an_unknown_instruction_set():
    with kernels.use_instruction_set("mmx"), pytest.raises(ValueError, match=r"'mmx'.*baseline"):
        EMA(8, factor=2)(torch.randn(1, 8, 3, 3))
