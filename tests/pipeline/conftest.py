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
            until=lambda e: e.map50 > 0.95,  # short of that, the norms' statistics still lag
        )


@pytest.fixture
def no_pictures(monkeypatch):
    """They take longer than a short run's training."""
    monkeypatch.setattr("rsfast.training.run._draw", lambda *_: None)
