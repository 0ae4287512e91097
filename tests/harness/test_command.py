import io
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
from rich.console import Console

import harness
import impl
from harness import run
from harness.experiment.plan import plan
from harness.results.reading import read_results
from harness.results.records import RunRecord
from harness.runner import progress
from impl.launcher import pool
from tests.clusters import eventually

ROOT = Path(__file__).parents[2]


def start(folder, *arguments, python=sys.executable):
    def hear_signals():  # which a shell's background jobs do not
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    (folder / "tmp").mkdir()
    variables = {"TMPDIR": str(folder / "tmp"), "PYTHONUNBUFFERED": "1", "PYTHONPATH": ""}
    return subprocess.Popen(
        [python, "-m", "harness.run", "quick", *arguments],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=hear_signals,
    )


@pytest.fixture
def installed(tmp_path):
    """The Python of a new environment that has the wheel. It borrows only the dependencies."""

    def output(*command, cwd=tmp_path):
        return subprocess.check_output(command, cwd=cwd, text=True).strip()

    output(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    install = ["install", "--no-index", "--no-deps", *tmp_path.glob("*.whl")]
    output(sys.executable, "-m", "pip", "--python", python, *install)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert output(python, "-Ic", "import impl; print(impl.__file__)").startswith(str(site))
    assert list(site.glob("impl/backend/cuda/sources/*.cuh"))
    return python


@pytest.mark.slow
def test_quick_runs_from_an_installed_wheel(installed, tmp_path):
    process = start(tmp_path, python=installed)
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    assert out.endswith("Report: results/quick/report.html\n")
    assert "\x1b" not in out
    folder = tmp_path / "results" / "quick"
    runs = pd.read_csv(folder / "runs.csv")
    assert runs["parity"].tolist() == ["pass"] * 4
    assert (runs["test_accuracy"] > 0.9).all()
    ours, theirs = runs["epoch_time_s"][2:]
    for text in (out, (folder / "report.md").read_text(), (folder / "report.html").read_text()):
        assert f"{theirs / ours:.2f}x" in text
    names = ["speed_up", "epoch_time", "scaling", "time_split", "accuracy", "loss"]
    names += ["time_to_target", "allreduce", "test_loss", "test_loss_by_time", "accuracy_by_time"]
    figures = {path.name for path in (folder / "figures").iterdir()}
    assert figures == {f"{name}.{kind}" for name in names for kind in ("png", "pdf")}


def test_a_dry_run_prints_the_plan_and_starts_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(pool, "LocalWorkers")
    assert run.main(["quick", "--dry-run", "--set", "workers=2", "repeats=2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "quick: 4 runs, with the results in results/quick"
    assert " workers=2 " in lines[1]
    assert lines[3:7] == [
        *(
            "[1/4] impl repeat=0",
            "[2/4] torch repeat=0",
            "[3/4] torch repeat=1",
            "[4/4] impl repeat=1",
        )
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "text"), [("--version", impl.__version__), ("--help", "dp_sweep, federated")]
)
def test_the_command_describes_itself(flag, text, capsys):
    with pytest.raises(SystemExit, match="0"):
        run.main([flag])
    assert text in capsys.readouterr().out


def test_a_terminal_gets_an_estimate_that_leaves_out_earlier_runs(read, monkeypatch):
    runs = [each for group in plan(read("repeats: 3")) for each in group]
    monkeypatch.setattr(progress, "time", clock := mock.Mock(**{"monotonic.return_value": 0}))
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=80)
    with progress.Progress(console, runs) as bar:
        for each in runs[:3]:
            bar.begin(each)
            bar.end(each, RunRecord("failed"), is_earlier=each is runs[0])
        clock.monotonic.return_value = 40
        bar.begin(runs[3])
        assert "about 60 s left" in console.file.getvalue()


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_a_notebook_gets_data_frames_and_a_command_to_repeat_them(tmp_path, capsys):
    changes = {
        "framework": "impl",
        "workers": 1,
        "optimizer.lr": np.array([1e-5, 0.1]),
        "epochs": 1,
    }
    runs, epochs = harness.run_experiment("quick", changes, out=tmp_path, quiet=True)
    assert runs["optimizer.lr"].tolist() == [1e-5, 0.1]
    assert epochs["run_id"].equals(runs["run_id"])
    assert harness.load_results(str(tmp_path)).runs.equals(runs)
    assert "<table" in harness.load_results(tmp_path)._repr_html_()
    assert capsys.readouterr() == ("", "")
    assert run.main(shlex.split(read_results(tmp_path).manifest.command)[3:]) == 0
    assert capsys.readouterr().out.count("(finished earlier)") == 2
    with pytest.raises(harness.InputError, match='Did you mean "epochs"'):
        harness.run_experiment("quick", {"epoch": 1}, out=tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_a_diverged_run_exits_with_1(tmp_path, capsys):
    flags = ["--set", "framework=impl", "workers=1", "optimizer.lr=0", "--set", "optimizer.lr=1e30"]
    assert run.main([*flags, "quick", "--out", str(tmp_path)]) == 1
    assert "impl: diverged. The loss was nan" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("epochs: 1\nbatchsize: 8", [], "sweep.yaml:2: unknown setting"),
        ("epochs: 1\nepochs: 2", [], 'sweep.yaml:2: "epochs" is given twice'),
        ("epochs: many", [], "sweep.yaml:1: epochs cannot be"),
        (None, [], "sweep.yaml: No such file"),
        ("epochs: 1", ["--out", "sweep.yaml"], "Give --out a writable folder"),
    ],
)
def test_bad_input_exits_with_2_before_any_worker_starts(
    content, flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(pool, "LocalWorkers")
    if content:
        Path("sweep.yaml").write_text(content)
    assert run.main(["sweep.yaml", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("results").exists()


def while_workers_start(process):
    while len(psutil.Process(process.pid).children()) < 2:
        time.sleep(0.02)


def once_printed(text):
    return lambda process: next(line for line in process.stdout if text in line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wait", "number", "finished_runs"),
    [
        (while_workers_start, signal.SIGINT, 0),
        (once_printed("impl: epoch 1/"), signal.SIGINT, 0),
        (once_printed("torch: epoch 1/"), signal.SIGINT, 1),
        (once_printed("impl: epoch 1/"), signal.SIGTERM, 0),
        (once_printed("impl: epoch 1/"), signal.SIGHUP, 0),
    ],
)
def test_ctrl_c_leaves_no_process_and_no_shared_memory(tmp_path, wait, number, finished_runs):
    shared_before = set(Path("/dev/shm").glob("rankwise-*"))
    process = start(tmp_path, "--set", "workers=2", f"epochs={8 if finished_runs else 1000}")
    try:
        wait(process)
        children = psutil.Process(process.pid).children(recursive=True)
        # A terminal signals the whole process group; `kill` only the one process.
        (os.kill if number == signal.SIGTERM else os.killpg)(process.pid, number)
        _, err = process.communicate(timeout=120)  # ends when no child holds the pipes
    finally:
        process.kill()
    assert process.returncode == 128 + number
    assert len(err.splitlines()) == (number == signal.SIGINT)
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    # Another test's job may be setting up just now.
    eventually(lambda: set(Path("/dev/shm").glob("rankwise-*")) <= shared_before)
    assert list((tmp_path / "tmp").glob("rankwise*")) == []
    tables = list(tmp_path.glob("results/quick/runs.csv"))
    assert len(list(tmp_path.glob("results/quick/report.html"))) == finished_runs
    assert sum(len(pd.read_csv(table)) for table in tables) == finished_runs
