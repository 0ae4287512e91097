import pytest

from harness.experiment.reading import read_experiment


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads an experiment from text, as the file sweep.yaml."""
    monkeypatch.chdir(tmp_path)

    def read(content, *overrides):
        path = tmp_path / "sweep.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_experiment(path.relative_to(tmp_path), overrides)

    return read
