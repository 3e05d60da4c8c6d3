"""Each benchmark races one case against its peers. The ratios are printed at the end."""

import os
from pathlib import Path

import pytest
import torch

import rsfast
from benchmarks import report
from rsfast.diagnostics.machine import describe_machine
from rsfast.diagnostics.speed import Contender, Setting, compare
from rsfast.ops.devices import DTYPES, resolve_device, training_dtype

ROWS, RESULTS = pytest.StashKey[list](), pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--device", default=None, help="default: a GPU if there is one")
    parser.addoption(
        "--weights", type=Path, help="for the accuracy on NWPU VHR-10; default: the bundled model"
    )
    parser.addoption("--seed", type=int, default=0, help="of the sweep's cases")
    parser.addoption("--report", type=Path, help="write the tables and the plot into this folder")


def pytest_configure(config):
    config.stash[ROWS], config.stash[RESULTS] = [], []


@pytest.fixture
def device(request):
    return resolve_device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def nwpu():
    if not os.environ.get("RSFAST_DATA"):
        pytest.skip("set RSFAST_DATA to a folder that holds nwpu-vhr10")
    return Path(os.environ["RSFAST_DATA"], "nwpu-vhr10")


@pytest.fixture(autouse=True)
def _native_precision(request, device):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    if parameters.get("precision") == "bfloat16" and training_dtype(device) is not torch.bfloat16:
        pytest.skip("this hardware has no bfloat16")


@pytest.fixture
def record(request):
    def note(*results):
        request.config.stash[RESULTS] += results
        assert [r for r in results if r.target and r.gain < r.target] == []

    return note


@pytest.fixture
def race(request, benchmark, device):
    def run(
        table,
        case,
        precision,
        *,
        training=True,
        compiled=False,
        seconds=1.0,
        target=None,
        peer=None,
    ):
        setting = Setting(device, DTYPES[precision], training)
        found = compare(case, setting, compiled=compiled, seconds=seconds, peer=peer)
        request.config.stash[ROWS].append(report.Row(table, precision, found, target))
        benchmark.extra_info.update(vars(found))
        # pytest-benchmark's own record of the fused path, to compare commits with.
        fused = Contender(case, setting, "fused", "channels-last")
        with rsfast.use_backend("fused"), torch.set_grad_enabled(training):
            benchmark.pedantic(fused.step, rounds=5, warmup_rounds=1)
        return found

    return run


def pytest_terminal_summary(terminalreporter, config):
    results, rows = config.stash[RESULTS], config.stash[ROWS]
    if results or rows:
        device = resolve_device(config.getoption("--device"))
        text = report.tables(results, rows, describe_machine(device))
        terminalreporter.write(f"\n{text}")
        if folder := config.getoption("--report"):
            folder.mkdir(parents=True, exist_ok=True)
            if rows:
                report.plot(rows, folder / f"{device.type}.png")
                text += f"\n![Speed-ups]({device.type}.png)\n"
            (folder / f"{device.type}.md").write_text(text)
