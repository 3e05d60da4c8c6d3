"""Replays the launchers' recordings into a stand-in for NVIDIA's driver, which keeps the bytes.

They must be what the launcher itself would pass for the same tensors. Prints how many launches of
each kernel were compared. It runs as a program of its own, as compile_for_gpus.py does.
"""

import ctypes
import json
import struct
import subprocess
import tempfile
from collections import Counter
from ctypes import POINTER, c_int, c_size_t, c_uint, c_void_p
from itertools import pairwise

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

from rsfast.ops import kernels, operator, replay
from tests.ops import compile_for_gpus as gpus

DRIVER = """
typedef unsigned U;
int (*launch)(void*, U, U, U, void*, void**), (*size_of)(void*, unsigned long);
int cuLaunchKernel(void* f, U x, U y, U z, U tx, U ty, U tz, U shared, void* stream, void** p) {
  return y * z * ty * tz != 1 || launch(f, x, tx, shared, stream, p);
}
int cuFuncGetParamInfo(void* f, unsigned long i, unsigned long* offset, unsigned long* size) {
  return !(*size = size_of(f, i));
}
int cuCtxGetCurrent(void** context) { *context = 0; return 0; }
int cuCtxSetCurrent(void* context) { return 0; }
int cuGetErrorString(int status, const char** text) { return 0; }
"""
STREAM = 77

loaded, direct, replayed, compared = [None], [], [], Counter()


@ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t)
def size_of(function, index):
    sizes = gpus.parameter_sizes(loaded[function])
    return sizes[index] if index < len(sizes) else 0


@ctypes.CFUNCTYPE(c_int, c_void_p, c_uint, c_uint, c_uint, c_void_p, POINTER(c_void_p))
def launch(function, programs, threads, shared, stream, pointers):
    sizes = gpus.parameter_sizes(loaded[function])
    values = [ctypes.string_at(pointers[i], size) for i, size in enumerate(sizes)]
    replayed.append((function, programs, threads, shared, stream, values))
    return 0


def compile_and_note(function, *arguments, grid, warmup, run=JITFunction.run, **options):
    kernel = run(function, *arguments, grid=grid, warmup=True, **options)
    if kernel.function is None:
        kernel.function = len(loaded)
        loaded.append(kernel)
    kinds = tree_leaves(tuple(kernel.src.signature.values()))
    values = [
        v for v, kind in zip(tree_leaves(arguments), kinds, strict=True) if kind != "constexpr"
    ]
    direct.append((kernel, grid[0], values))
    return kernel


def compare(launcher, arguments):
    """Recorded on other tensors."""
    others = tree_map_only(
        torch.Tensor, lambda t: t.new_empty_strided(t.shape, t.stride()), arguments
    )
    (recorded := replay.Replayed(launcher))(*others)
    direct.clear(), replayed.clear()
    recorded(*arguments)
    if direct:  # it was not recorded
        return
    launcher(*arguments)
    given, scratch = {id(t) for t in tree_leaves(arguments)}, {}
    for (kernel, programs, values), (*launched, found) in zip(direct, replayed, strict=True):
        facts = kernel.metadata
        assert launched == [kernel.function, programs, 32 * facts.num_warps, facts.shared, STREAM]
        for value, raw in zip([*values, 0, 0], found, strict=True):
            number = int.from_bytes(raw, "little", signed=True)
            if isinstance(value, float):
                assert raw == struct.pack("f", value)
            elif not isinstance(value, torch.Tensor):
                assert number == value
            elif id(value) in given:
                assert number == value.data_ptr()
            else:
                assert scratch.setdefault(id(value), (number, value.nbytes))[0] == number
        compared[f"{kernel.src.fn.module}.{kernel.name}"] += 1
    spans = sorted(scratch.values())
    assert all(start % 16 == 0 for start, _ in spans)
    assert all(a + size <= b for (a, size), (b, _) in pairwise(spans))


class Comparing:
    """In place of an op's module of launchers."""

    def __init__(self, name, load=operator.import_module):
        self.module = load(name)

    def __getattr__(self, name):
        return lambda *arguments: compare(getattr(self.module, name), arguments)


def main():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", "driver"]
        subprocess.run(command, input=DRIVER, text=True, cwd=folder, check=True)
        driver = ctypes.CDLL(f"{folder}/driver")
    for name, callback in (("launch", launch), ("size_of", size_of)):
        c_void_p.in_dll(driver, name).value = ctypes.cast(callback, c_void_p).value
    JITFunction.run, operator.import_module = compile_and_note, Comparing
    kernels.stream_of = lambda _: STREAM
    with gpus.pretending(90):
        gpus.model_shapes(torch.bfloat16)
    print(json.dumps(compared))


if __name__ == "__main__":
    main()
