import json

import pytest

import rsfast
from rsfast.models.weights import load_weights
from rsfast.training import ablation
from rsfast.training.session import Session


@pytest.mark.usefixtures("no_pictures")
def test_a_stopped_ablation_goes_on_and_writes_its_table(run, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(ablation, "ROWS", (ablation.ROWS[0], ablation.ROWS[-2]))
    epochs, run_epoch = [], Session.run_epoch

    def stopping(session, on_step):
        epochs.append((session.settings.model, session.settings.seed))
        if len(epochs) == 2:
            raise KeyboardInterrupt
        return run_epoch(session, on_step)

    monkeypatch.setattr(Session, "run_epoch", stopping)
    command = "ablate", scenes, "--epochs=1", "--seeds=2", "--imgsz=64", "--device=cpu", "--json"
    table = tmp_path / "runs/ablation/ablation.md"
    assert run(*command)[0] == 130
    assert len(table.read_text().splitlines()) == 3
    status, out, _ = run(*command)
    assert epochs == [("yolov8n", 0), *[("rs-featfusenet", 0)] * 2, ("yolov8n", 1)]
    first, other = json.loads(out)["rows"]
    last = table.with_name("yolov8n-seed1") / "last.safetensors"
    assert first["map50"][1] == rsfast.evaluate(rsfast.load(last, "cpu"), scenes, "val").map50
    assert (status, len(other["map50"])) == (0, 1)
    assert f"| YOLOv8n | 2 | {50 * sum(first['map50']):.1f} (" in table.read_text()
    plain = table.with_name("rs-featfusenet-esha_residual-false-seed0") / "last.safetensors"
    assert not load_weights(plain).model.attention.residual
    assert "has epochs 1" in run(*command, "--epochs=2")[2]


def test_every_row_is_another_model():
    built = {rsfast.create_model(row.model, **row.options).architecture for row in ablation.ROWS}
    assert len(built) == len({row.folder(0) for row in ablation.ROWS}) == len(ablation.ROWS)
