"""Today's code goes on from the files that a release has written, and ends where the release did.

tests/saved/make.py wrote the files, and defines the jobs. Weights agree bit for bit only on one
type of processor, so they are compared with a tolerance. A test shows that it is tight enough.
"""

import shutil
from pathlib import Path

import cloudpickle
import pytest

import impl
import impl.distributed as dist
from tests.saved import make

VERSION_1 = Path(__file__).parents[1] / "saved" / "version_1"
CHECKPOINTS, SWEEP = VERSION_1 / "checkpoints", VERSION_1 / "interrupted_sweep"
TOLERANCE = 2e-5
# Another processor's last bit can tip a gradient to the next float16, which is 1e-3 of it away.
FP16_TOLERANCE = 5e-4

cloudpickle.register_pickle_by_value(make)


def distance(weights, job):
    """Return the largest difference from the weights that the release reached."""
    reached = impl.load(CHECKPOINTS / "reached.safetensors")[job]
    return max(impl.compare_parameters(weights, reached).values(), default=0)


def resume(job, folder):
    trainer = make.fit(job, folder)
    assert trainer.resumed
    return trainer.model


def zero(state, key):
    """Zero every tensor that lies anywhere under `key` in a checkpoint, and count them."""

    def visit(value, is_inside):
        if isinstance(value, impl.Tensor):
            return is_inside and value.zero_() is value
        if isinstance(value, dict):
            return sum(visit(inner, is_inside or name == key) for name, inner in value.items())
        return sum(visit(inner, is_inside) for inner in value) if isinstance(value, list) else 0

    return visit(state, False)


@pytest.mark.filterwarnings("error")  # A warning would say that something was not restored.
@pytest.mark.parametrize("job", make.JOBS)
def test_a_trainer_resumes_to_the_released_weights(job, tmp_path):
    shutil.copy(CHECKPOINTS / f"{job}.safetensors", tmp_path / "checkpoint-000000006.safetensors")
    assert distance(resume(job, tmp_path), job) < (FP16_TOLERANCE if job == "fp16" else TOLERANCE)


@pytest.mark.parametrize(
    ("job", "lost"),
    [
        *((job, "momentum_buffer") for job in make.JOBS if job not in ("ddp", "sharded")),
        ("ddp", "exp_avg"),
        ("sharded", "exp_avg_sq"),
        ("topk", "residual"),
        ("powersgd", "residual"),
        ("local_sgd", "outer"),
        ("local_sgd", "anchor"),
    ],
)
def test_a_lost_part_of_the_state_is_far_outside_the_tolerance(job, lost, tmp_path):
    checkpoint = impl.load(CHECKPOINTS / f"{job}.safetensors")
    assert zero(checkpoint, lost)
    impl.save(checkpoint, tmp_path / "checkpoint-000000006.safetensors")
    assert distance(resume(job, tmp_path), job) > 20 * FP16_TOLERANCE


def test_a_stepper_resumes_to_the_released_weights_only_with_its_residuals(threads):
    def resumed_distance():
        ranks = dist.spawn(make.take_steps, (make.STOP_AT, checkpoint), nprocs=2, client=threads)
        return distance(ranks[0]["model"], "stepper")

    checkpoint = impl.load(CHECKPOINTS / "stepper.safetensors")
    assert resumed_distance() < TOLERANCE
    assert zero(checkpoint, "residual")
    assert resumed_distance() > 100 * TOLERANCE


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Work in a copy of the stored sweep, and return its results folder."""
    monkeypatch.chdir(shutil.copytree(SWEEP, tmp_path / "sweep"))
    return Path("results")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.slow
def test_an_interrupted_sweep_loads_and_reports(sweep):
    import harness
    from harness.report.__main__ import main

    runs, epochs = harness.load_results(sweep)
    assert (runs["strategy"].tolist(), runs["status"].tolist()) == (["ddp"], ["ok"])
    assert epochs["epoch"].tolist() == [1, 2, 3]
    assert main([str(sweep)]) == 0
    assert f"{100 * runs['test_accuracy'].item():.2f}" in (sweep / "report.md").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_a_sweep_keeps_the_released_runs_and_can_go_on_from_them(sweep, threads):
    import harness

    stored = SWEEP / "results"
    old = harness.load_results(stored)

    # A run's id includes our sources, so today's runs are other runs. The earlier ones must stay.
    new = harness.run_experiment("sweep.yaml", out=sweep, client=threads, quiet=True)
    assert contents(stored / "runs").items() <= contents(sweep / "runs").items()
    (earlier,) = (sweep / "earlier").iterdir()
    assert harness.load_results(earlier).runs.equals(old.runs)
    assert set(old.runs) <= set(new.runs)
    assert set(old.epochs) <= set(new.epochs)
    finished, interrupted = (sweep / "runs" / run_id for run_id in new.runs["run_id"])
    released = stored / "runs" / old.runs["run_id"].item() / "model.safetensors"
    assert not impl.compare_parameters(finished / "model.safetensors", released, atol=TOLERANCE)

    # Under today's ids, the released record is taken as it is, and the checkpoint is resumed.
    for folder, marker in {finished: "record.json", interrupted: "checkpoint-*"}.items():
        (file,) = stored.glob(f"runs/*/{marker}")
        shutil.rmtree(folder)
        shutil.copytree(file.parent, folder)
    runs, _ = harness.run_experiment("sweep.yaml", out=sweep, client=threads, quiet=True)
    assert runs["invocation"][0] == old.runs["invocation"].item()
    assert (runs["status"].tolist(), runs["restarts"].tolist()) == (["ok", "ok"], [0, 1])
    weights = interrupted / "model.safetensors"
    assert not impl.compare_parameters(weights, "reached.safetensors", atol=TOLERANCE)
