import pytest

from rsfast.diagnostics.cases import OTHER_CASES, TARGET_CASES


def each_case(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.title)


@each_case(TARGET_CASES)
def test_targets(race, device, case):
    on_gpu = device.type == "cuda"
    precision, target = ("float16", case.gpu_target) if on_gpu else ("float32", case.cpu_target)
    found = race("Targets", case, precision, compiled=True, seconds=6, target=target)
    assert found.speed_up() >= target


@each_case(TARGET_CASES)
@pytest.mark.parametrize("precision", ["bfloat16"])
def test_bfloat16(race, case, precision):
    assert race("In bfloat16", case, precision, compiled=True, seconds=3).speed_up() >= 1


@each_case(OTHER_CASES)
@pytest.mark.parametrize("training", [True, False], ids=["step", "inference"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_never_slower_than_eager(race, case, training, precision):
    found = race("Other shapes, against eager", case, precision, training=training, seconds=0.6)
    for layout, milliseconds in found.fused_ms.items():
        assert milliseconds <= found.peer_ms.get(f"eager {layout}", max(found.peer_ms.values()))
