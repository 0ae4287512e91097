"""Sweeps on clusters that somebody else has started."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from harness import run
from impl.launcher.actor_group import ActorGroup
from tests import clusters

pytestmark = pytest.mark.slow

MODEL = """
from widths import HIDDEN

def build(fw, shape, classes):
    layers = fw.nn.Linear(shape[0], HIDDEN), fw.nn.Tanh(), fw.nn.Linear(HIDDEN, classes)
    return fw.nn.Sequential(*layers)
"""


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """With a data set and a model of the user's own, in a folder that no worker runs in."""
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)
    Path("widths.py").write_text("HIDDEN = 5")
    rows = [f"{n % 2},{n % 2 + n % 7 / 20},{n % 5}" for n in range(200)]
    Path("data.csv").write_text("\n".join(["label,a,b", *rows]))
    Path("sweep.yaml").write_text("dataset: data.csv\nmodel: model.py:build\nbatch_size: 8")
    return ["sweep.yaml", "--out", "out"]


@pytest.mark.usefixtures("undrawn")
def test_a_sweep_under_tls_needs_no_shared_disk(cluster, experiment, monkeypatch, capsys):
    call_each, sent = ActorGroup.call_each, []

    def spy(actors, ranks, method, *args):
        if method == "store_chunk":
            sent.extend(ranks)
            for name in ("model.py", "widths.py", "data.csv"):
                Path(name).unlink(missing_ok=True)
        return call_each(actors, ranks, method, *args)

    monkeypatch.setattr(ActorGroup, "call_each", spy)
    assert run.main([*experiment, *cluster.flags, "--set", "workers=[2, 3]"]) == 0
    err = capsys.readouterr().err
    assert (
        err == "Warning: the cluster uses TLS, but the reference's gloo traffic is not encrypted.\n"
    )
    runs = pd.read_csv("out/runs.csv")
    assert runs["transport_used"].tolist() == ["shm", "gloo", "dask", "gloo"]
    assert runs["parity"].tolist() == ["pass"] * 4
    assert (runs["test_accuracy"] == 1).all()
    assert runs["peak_rss_mb"].isna().all()
    assert sent == [0]  # The host's other workers share what that one was sent.
    assert "of an existing cluster" in Path("out/report.md").read_text()
    assert cluster.user.submit(abs, -3, pure=False).result(60) == 3


@pytest.mark.usefixtures("undrawn")
def test_on_threads_the_reference_is_skipped(threads, experiment, capsys):
    flags = [*experiment, "--scheduler", threads.scheduler.address, "--set", "workers=2"]
    assert run.main(flags) == 0
    runs = pd.read_csv("out/runs.csv")
    assert runs["status"].tolist() == ["ok", "skipped"]
    assert runs["parity"].tolist() == ["unchecked"] * 2
    assert "these workers are threads" in capsys.readouterr().out
    assert run.main([*flags, "framework=torch"]) == 1


def test_across_two_hosts_auto_is_tcp_and_a_cut_link_is_an_error(experiment, tmp_path):
    def start(*arguments):
        command = [*here, sys.executable, "-m", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    Path("forever.py").write_text(
        "import impl.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.barrier()\n"
        "print(dist.get_backend())\n"
        "while True: dist.barrier()"
    )
    (folder := tmp_path / "cluster").mkdir()
    with (
        clusters.two_hosts() as ((near, here), (far, there)),
        clusters.started(folder, host=near, prefix=here) as cluster,
    ):
        cluster.start_workers([near], here)
        cluster.start_workers([far], there)
        with start("harness.run", *experiment, *cluster.flags, "--set", "workers=2") as sweep:
            assert (sweep.communicate()[1], sweep.returncode) == ("", 0)
        runs = pd.read_csv("out/runs.csv")
        assert runs["transport_used"].tolist() == ["tcp", "gloo"]
        assert runs["parity"].tolist() == ["pass"] * 2

        flags = "--nproc-per-node=2", "--timeout=3", *cluster.flags
        with start("impl.distributed.run", *flags, "forever.py") as job:
            try:
                assert job.stdout.readline() == "tcp\n"
                subprocess.run([*there, "ip", "link", "set", "wire", "down"], check=True)
                _, error = job.communicate(timeout=120)
            finally:
                job.kill()
        assert job.returncode == 1
        assert error.startswith("Rank 1 is frozen or cut off")
        assert "Rank 1 kept the others waiting" in error
