"""Builds rsfast._native with CMake and ninja. The rest of the packaging is in pyproject.toml.

RSFAST_CUDA=1 or 0 forces the CUDA kernels on or off. By default they are built where there is a
usable nvcc or an NVIDIA driver. RSFAST_SANITIZE=1 builds the CPU kernels with AddressSanitizer.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from ctypes.util import find_library
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NVCC_WHEELS = [
    f"nvidia-{part}==13.0.*"
    for part in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")
]


def toolkit_nvcc() -> str | None:
    """The installed nvcc, unless it is too old for Hopper or rejects the host's compiler."""
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which(home / "bin" / "nvcc")
    if nvcc is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text("#include <stdexcept>\n")
        command = [nvcc, "-std=c++17", "-arch=sm_90", "-c", "probe.cu"]
        probe = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return nvcc if probe.returncode == 0 else None


def wheel_nvcc() -> str:
    for folder in sys.path:
        if nvcc := shutil.which(Path(folder, "nvidia", "cu13", "bin", "nvcc")):
            return nvcc
    raise SystemExit(
        f"The CUDA kernels need nvcc: install {' '.join(NVCC_WHEELS)}, or set RSFAST_CUDA=0."
    )


def switch(name: str) -> bool | None:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"{name} must be 0 or 1, not {value!r}.")
    return value == "1" if value else None


SANITIZE = bool(switch("RSFAST_SANITIZE"))
FORCE_CUDA = False if SANITIZE else switch("RSFAST_CUDA")
NVCC = None if FORCE_CUDA is False else toolkit_nvcc()
WITH_CUDA = bool(NVCC or find_library("cuda")) if FORCE_CUDA is None else FORCE_CUDA


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name))
            .resolve()
            .parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "RSFAST_CUDA": WITH_CUDA,
            "RSFAST_SANITIZE": SANITIZE,
        }
        if WITH_CUDA and NVCC:
            options["CMAKE_CUDA_COMPILER"] = NVCC
        elif WITH_CUDA:
            options["CMAKE_CUDA_COMPILER"] = nvcc = wheel_nvcc()
            # nvcc looks for its libraries in lib64, and the wheels put them in lib.
            options["CMAKE_CUDA_FLAGS"] = f'-L"{Path(nvcc).parents[1] / "lib"}"'
        # A fresh folder: CMake's cache would point into an earlier build's deleted environment.
        with tempfile.TemporaryDirectory() as folder:
            definitions = [f"-D{name}={value}" for name, value in options.items()]
            subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-GNinja", *definitions], check=True)
            subprocess.run(["cmake", "--build", folder], check=True)


setup(
    ext_modules=[Extension("rsfast._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    # pip adds these to the isolated build environment.
    setup_requires=NVCC_WHEELS if WITH_CUDA and not NVCC else [],
)
