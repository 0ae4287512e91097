import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from harness import run
from impl.distributed.launcher import pool
from tests.clusters import eventually

QUICK = Path(__file__).parents[2] / "experiments" / "quick.yaml"


def start(folder, *arguments):
    (folder / "tmp").mkdir()
    return subprocess.Popen(
        [sys.executable, "-m", "harness.run", QUICK, *arguments],
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder / "tmp"), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_quick_runs_end_to_end(tmp_path):
    process = start(tmp_path)
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    assert out.endswith("Report: results/quick/report.html\n")
    folder = tmp_path / "results" / "quick"
    runs = pd.read_csv(folder / "runs.csv")
    assert runs["parity"].tolist() == ["pass"] * 4
    assert (runs["test_accuracy"] > 0.9).all()
    ours, theirs = runs["epoch_time_s"][2:]
    for text in (out, (folder / "report.md").read_text(), (folder / "report.html").read_text()):
        assert f"{theirs / ours:.2f}x" in text
    figures = {path.stem for path in (folder / "figures").iterdir()}
    assert figures == {"accuracy", "loss", "epoch_time", "allreduce"}


def test_a_diverged_run_exits_with_1(tmp_path, capsys):
    flags = ["--set", "framework=impl", "workers=1", "optimizer.lr=0", "--set", "optimizer.lr=1e30"]
    assert run.main([*flags, str(QUICK), "--out", str(tmp_path)]) == 1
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
