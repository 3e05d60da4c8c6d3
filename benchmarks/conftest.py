"""Each benchmark races one case against its peers. The ratios are printed at the end."""

from pathlib import Path

import pytest
import torch

import rsfast
from benchmarks import report
from rsfast.diagnostics.machine import describe_machine
from rsfast.diagnostics.speed import Contender, Setting, compare
from rsfast.ops.devices import DTYPES, resolve_device

ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--device", default=None, help="default: a GPU if there is one")
    parser.addoption("--report", type=Path, help="write the tables and the plot into this folder")


def pytest_configure(config):
    config.stash[ROWS] = []


@pytest.fixture
def device(request):
    return resolve_device(request.config.getoption("--device"))


@pytest.fixture
def race(request, benchmark, device):
    def run(table, case, precision, *, training=True, compiled=False, seconds=1.0, target=None):
        setting = Setting(device, DTYPES[precision], training)
        found = compare(case, setting, compiled=compiled, seconds=seconds)
        request.config.stash[ROWS].append(report.Row(table, precision, found, target))
        benchmark.extra_info.update(vars(found))
        # pytest-benchmark's own record of the fused path, to compare commits with.
        fused = Contender(case, setting, "fused", "channels-last")
        with rsfast.use_backend("fused"), torch.set_grad_enabled(training):
            benchmark.pedantic(fused.step, rounds=5, warmup_rounds=1)
        return found

    return run


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[ROWS]:
        device = resolve_device(config.getoption("--device"))
        text = report.tables(rows, describe_machine(device))
        terminalreporter.write(f"\n{text}")
        if folder := config.getoption("--report"):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{device.type}.md").write_text(f"{text}\n![Speed-ups]({device.type}.png)\n")
            report.plot(rows, folder / f"{device.type}.png")
