"""Plain pip, with build isolation, from each kind of source. Each runs outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def sdist(folder):
    subprocess.run([sys.executable, "-m", "build", "--sdist", "-o", folder, CHECKOUT], check=True)
    return next(folder.glob("*.tar.gz"))


def wheel(folder):
    subprocess.run(
        [*PIP, "wheel", "--no-deps", "--no-cache-dir", "-w", folder, sdist(folder)], check=True
    )
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize(
    ("source", "environment", "has_cuda"),
    [
        (sdist, {"RSFAST_CUDA": "0"}, False),
        (wheel, {"RSFAST_CUDA": "1"}, True),
        # No toolkit, so nvcc comes from NVIDIA's wheels.
        (git_url, {"RSFAST_CUDA": "1", "CUDACXX": "none", "CUDA_HOME": "none"}, True),
    ],
)
def test_install(tmp_path, monkeypatch, source, environment, has_cuda):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    target = tmp_path / "site"
    subprocess.run(
        [*PIP, "install", "--no-deps", "--no-cache-dir", "--target", target, source(tmp_path)],
        check=True,
    )

    def run(*arguments):
        outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
        return subprocess.check_output([sys.executable, *arguments], text=True, **outside)

    where = run("-c", "from rsfast import _native as n; print(hasattr(n, 'cuda'), n.__file__)")
    assert where.startswith(f"{has_cuda} {target}")
    assert (target / "rsfast/integrations/ultralytics/rs-featfusenet.yaml").is_file()
    assert "research" in next(target.glob("rsfast-*/licenses/**/TERMS.txt")).read_text()
    assert run("-c", "import rsfast; print(rsfast.load().names[0])") == "airplane\n"
    assert run(target / "bin" / "rsfast", "check", "--device", "cpu").count(" ok") == 42
