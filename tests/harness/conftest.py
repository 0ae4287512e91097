import io
from unittest import mock

import pytest
from rich.console import Console

from harness.experiment.plan import plan
from harness.experiment.reading import read_experiment
from harness.results.folder import claimed
from harness.results.provenance import describe_environment
from harness.results.reading import read_results
from harness.results.records import Curves, EpochRecord, EvaluationRecord, RunRecord
from harness.results.writing import ResultsWriter
from harness.runner.progress import Progress
from harness.runner.sweep import Sweep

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
def sweep(workers, read, tmp_path, monkeypatch):
    """Runs an experiment. Its parity checks take four steps, where direct ones take ten."""
    monkeypatch.setattr("harness.parity.checking.STEPS", 4)

    def sweep(*overrides, fresh=False):
        experiment, folder = read(SMALL, *overrides), tmp_path / "out"
        workers.datasets.update(experiment.datasets)
        gpu_statuses = workers.gpu_statuses_for(experiment.cells)
        groups, environment = (
            plan(experiment),
            describe_environment(experiment, gpu_statuses=gpu_statuses),
        )
        progress = Progress(
            Console(file=io.StringIO(), markup=False), [run for each in groups for run in each]
        )
        with claimed(folder):
            writer = ResultsWriter(folder, experiment, environment, "test", fresh=fresh)
            Sweep(workers, writer, progress, wants_torch=experiment.wants_torch).run(groups)
        return read_results(folder)

    return sweep


@pytest.fixture
def store(read, tmp_path):
    """Writes made-up records for an experiment's runs, and reads them back."""

    def store(content, record_for=lambda run: finished(1), folder="out"):
        experiment, folder = read(content), tmp_path / folder
        with claimed(folder), mock.patch.object(ResultsWriter, "update"):
            environment = describe_environment(experiment)
            writer = ResultsWriter(folder, experiment, environment, "run `x`\n<y>")
            for run in (run for group in plan(experiment) for run in group):
                record = record_for(run)
                writer.add(run, record, curves_of(record), None)
            writer.write_tables()
        return read_results(folder)

    return store


def finished(seconds, **fields):
    usual = {
        "test_accuracy": 0.9712,
        "allreduce_mb_per_epoch": 410.416,
        "peak_rss_mb": 500,
        "transport_used": "shm",
        "parity": "pass",
        "parity_error": 3e-7,
    }
    row = {"status": "ok", "epoch_time_s": seconds, **usual, **fields}
    row.setdefault("test_loss", 1 - row["test_accuracy"])
    row.setdefault("steps_to_target", row.get("epochs_to_target"))
    return RunRecord.from_row(row)


def curves_of(record):
    """Make up two epochs of one step each, of which the second ends as the record does."""
    curves, seconds, sent = Curves(), record.epoch_time_s, record.sent_mb_per_epoch
    for n in (1, 2) if record.status == "ok" else ():
        score = record.figures["test_accuracy"] - 0.1 * (2 - n)
        figures = {"test_accuracy": score, "test_loss": 1 - score}
        curves.epochs.append(EpochRecord(n, 1 - score, score, seconds, 2.0, sent_mb=sent))
        curves.evaluations.append(
            EvaluationRecord(n, n, n * seconds, sent and n * sent, 1 - score, figures)
        )
    return curves
