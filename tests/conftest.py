import gc
import os
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.register_assert_rewrite("tests.ops.helpers", "tests.integrations.helpers")

# Triton reads this as it is imported. Without a GPU, its interpreter runs the real kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# For the workers, and the processes that tests start. They share the cores, so none may spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if "slow" in item.keywords and not item.config.getoption("--slow"):
        pytest.skip("takes minutes or gigabytes; pass --slow")


@pytest.fixture(scope="session", autouse=True)
def _quicker_process():
    """Spares every test the page faults on fresh maps, and the collector's walks over torch."""
    gc.freeze()
    with import_module("rsfast.ops.tuning").keeping_freed_memory():
        yield
    gc.unfreeze()  # or Triton reports its objects as leaks


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in a scratch folder. Returns its status, stdout and stderr."""
    from rsfast.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # so that it is restored

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["rsfast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return command


@pytest.fixture(scope="session")
def nwpu():
    if not os.environ.get("RSFAST_DATA"):
        pytest.skip("set RSFAST_DATA to a folder that holds nwpu-vhr10")
    return Path(os.environ["RSFAST_DATA"], "nwpu-vhr10")


@pytest.fixture(scope="session")
def _offline_ultralytics():
    try:
        return import_module("benchmarks.peer").ultralytics()
    except ImportError:
        pytest.skip("needs Ultralytics")


@pytest.fixture
def ultralytics(_offline_ultralytics, monkeypatch):
    """It may not take every core, and the other process-wide settings that it changes go back."""
    filling = torch.utils.deterministic
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory)
    with mock.patch.dict(os.environ):
        yield _offline_ultralytics


@pytest.fixture(scope="session")
def yolo_data(scenes, tmp_path_factory):
    """The scenes in Ultralytics' layout."""
    return import_module("benchmarks.peer").write_dataset(scenes, tmp_path_factory.mktemp("yolo"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from rsfast.data.synthetic import write_scenes

    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, 20, 96)
    return folder
