import pytest

import rsfast
from rsfast.data.synthetic import write_scenes


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run that has learned the generated scenes."""
    folder = tmp_path_factory.mktemp("trained")
    write_scenes(folder / "scenes", 200, 96)
    with rsfast.use_backend("fused"):
        return rsfast.train(
            folder / "scenes",
            epochs=25,
            imgsz=96,
            batch=8,
            out=folder,
            # It passes 0.9 abruptly, and takes some epochs more to do as well inside a scene.
            until=lambda e: e.epoch >= 12 and e.map50 > 0.95,
        )


@pytest.fixture
def no_pictures(monkeypatch):
    """They take longer than a short run's training."""
    monkeypatch.setattr("rsfast.training.run._draw", lambda *_: None)
