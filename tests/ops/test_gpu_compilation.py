"""The GPU kernels compile for real GPUs, whether or not there is one here."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import product

import pytest
import torch

from rsfast.ops import kernels

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.xdist_group("compiling")  # they share Triton's cache

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
KERNELS = 17  # three for EMA, two for attention, eight for the PFEM gate, four for batch norm


def compile_for_gpus(*arguments, program="compile_for_gpus"):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"tests.ops.{program}", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize(
    ("job", "capability", "dtype"),
    [
        ("usual_shapes", 90, "bfloat16"),  # as a GPU trains
        *(
            pytest.param("model_shapes", *pair, marks=pytest.mark.slow)
            for pair in product(SHARED_MEMORY, ["float32", "bfloat16", "float16"])
        ),
    ],
)
def test_model_shapes_fit_without_spills_or_tf32(job, capability, dtype):
    found = compile_for_gpus(job, capability, dtype)
    assert len({k["kernel"] for k in found}) == KERNELS
    assert [
        k for k in found if k["shared"] > SHARED_MEMORY[capability] or k["stack"] or k["tf32"]
    ] == []


@pytest.mark.parametrize(
    ("job", "capability", "dtype"),
    [
        ("folded_layers", 86, "float16"),
        *(
            pytest.param("folded_model", *pair, marks=pytest.mark.slow)
            for pair in [(80, "bfloat16"), (86, "float16"), (90, "float16"), (90, "float32")]
        ),
    ],
)
def test_a_folded_models_kernels_fit_without_spills(job, capability, dtype):
    found = compile_for_gpus(job, capability, dtype)
    assert len({k["kernel"] for k in found if "folded" in k["kernel"]}) >= 4
    assert [k for k in found if k["shared"] > SHARED_MEMORY[capability] or k["stack"]] == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_unusual_shapes_fit_the_smallest_shared_memory(dtype):
    found = compile_for_gpus("unusual_shapes", 86, dtype)
    assert len({k["kernel"] for k in found}) == KERNELS + 1  # and the probe
    assert [k for k in found if k["shared"] > SHARED_MEMORY[86]] == []
    # The last launches allow TF32, which only float32 attention takes up.
    assert sum(k["tf32"] for k in found) == (2 if dtype == "float32" else 0)


def test_fifty_sizes_need_few_compilations():
    """Both memory formats together."""
    counts = compile_for_gpus("fifty_sizes", 90, "float32")
    assert len(counts) == KERNELS
    assert max(counts.values()) <= 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
def test_replayed_launches_pass_what_the_launchers_would():
    assert len(compile_for_gpus(program="replay_without_gpu")) == KERNELS


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_extension_holds_cuda_code_and_ptx():
    def dump(option):
        command = [triton.knobs.nvidia.cuobjdump.path, option, kernels.extension().__file__]
        return subprocess.check_output(command, text=True)

    assert {"80", "86", "90"} <= set(re.findall(r"sm_(\d+)", dump("-lelf")))
    assert "sm_90" in dump("-lptx")
    assert set(re.findall(r"STACK:(\d+)", dump("-res-usage"))) == {"0"}
