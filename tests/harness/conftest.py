import io

import pytest
from rich.console import Console

from harness.experiment.plan import plan
from harness.experiment.reading import read_experiment
from harness.progress import Progress
from harness.provenance import describe_environment
from harness.results import ResultsWriter, claimed, read_results
from harness.sweep import Sweep

SMALL = "epochs: 2\ntrain_samples: 1000\ntarget_accuracy: 0.3\noptimizer.lr: 0.05\nworkers: 3\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads an experiment from text, as the file sweep.yaml."""
    monkeypatch.chdir(tmp_path)

    def read(content, *overrides):
        path = tmp_path / "sweep.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_experiment(path.relative_to(tmp_path), overrides)

    return read


@pytest.fixture
def sweep(workers, read, tmp_path):
    def sweep(*overrides, fresh=False):
        experiment, folder = read(SMALL, *overrides), tmp_path / "out"
        workers.datasets.update(experiment.datasets)
        offers = workers.offers_for(experiment.cells)
        groups, environment = plan(experiment), describe_environment(experiment, offers=offers)
        progress = Progress(Console(file=io.StringIO()), [run for each in groups for run in each])
        with claimed(folder):
            writer = ResultsWriter(folder, experiment, environment, "test", fresh=fresh)
            Sweep(workers, writer, progress).run(groups)
        return read_results(folder)

    return sweep
