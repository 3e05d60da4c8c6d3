"""Every op, module and model beside eager PyTorch, on the default back end. None may be slower."""

import pytest
import torch

from benchmarks import sweep
from benchmarks.report import Sweep, Trial
from rsfast.diagnostics.speed import Contender, race
from rsfast.ops.tuning import keeping_freed_memory


def trial(draw):
    ways = {way: Contender(draw.case, draw.setting, way, draw.layout) for way in ("fused", "eager")}
    ways["fused"].backend = "auto"
    ours, theirs = (way.run(0, at_least=1)[0] for way in ways.values())
    times = race(ways, 0.2)
    gain, share = times["eager"] / times["fused"], sweep.floor_ms(draw) / times["fused"]
    print(f"{gain:6.2f}x {times['fused']:9.3f} ms {share:5.0%}  {draw.title}")
    return Trial(draw.title, gain, theirs / ours, share)


@pytest.mark.parametrize("subject", sweep.SUBJECTS)
@keeping_freed_memory()
def test_sweep(record, request, device, subject):
    threads, trials = torch.get_num_threads(), []
    try:
        for draw in list(sweep.draws(subject, device, request.config.getoption("--seed"))):
            torch.set_num_threads(draw.threads)
            trials.append(trial(draw))
    finally:
        torch.set_num_threads(threads)
    record(Sweep(subject, trials))
