"""Sweeps of simulated runs. Most are on a cluster of threads, so that a test can watch them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import harness
import impl
from harness import hosts
from harness.errors import InputError
from harness.parity.checking import ON_FEW
from harness.runner import attempts
from harness.runner.sweep import Sweep
from harness.tasks.data import TaskData
from impl.distributed import Timeline
from impl.errors import DistributedError
from impl.launcher.job_monitor import Supervisor
from impl.train import loop

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
TINY = {
    "framework": "impl",
    "dataset": lambda: (X, (X.sum(1) > 0).astype(int)),
    "model": {"name": "mlp", "hidden": [4]},
    "transport": "simulated",
    "train_samples": 240,
    "batch_size": 48,
    "compile": False,
}
STEPS, WEIGHT_BYTES = 5, 4 * (6 * 4 + 4 + 4 * 2 + 2)
DIES_ONCE = """
import os
from pathlib import Path

def build(fw, shape, classes):
    class Net(fw.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            if self.calls == 20 and Path({marker!r}).exists():
                Path({marker!r}).unlink()
                os._exit(1)
            return super().forward(x.flatten(1))

    return Net(784, classes)
"""


@pytest.fixture
def simulate(threads, read, undrawn):
    def simulate(fresh=False, **settings):
        options = {"out": "out", "client": threads, "quiet": True, "fresh": fresh}
        return harness.run_experiment(TINY | settings, **options).runs

    return simulate


def weights(runs, row=0):
    return impl.load(Path("out/runs", runs["run_id"][row], "model.safetensors"))


def test_a_simulated_run_has_the_real_bits_and_the_models_time(simulate, monkeypatch):
    real = weights(simulate(transport="tcp", workers=3, algorithm="ring", partition="iid"))
    spies = {
        name: mock.create_autospec(function, side_effect=function)
        for name, function in {"warm_up": loop.warm_up, "inputs": TaskData.model_inputs}.items()
    }
    monkeypatch.setattr(loop, "warm_up", spies["warm_up"])
    monkeypatch.setattr(TaskData, "model_inputs", spies["inputs"])
    runs = simulate(
        workers=3,
        algorithm="ring",
        partition="iid",
        timeline=2,
        link={"mbit_per_s": 0.1, "latency_ms": 10},
        compute={"step_ms": 100, "slow": {2: 3}},
    )
    assert impl.compare_parameters(weights(runs), real) == {}
    ring_s = 4 * (0.01 + WEIGHT_BYTES * 8e-5 / 3)
    (run,) = runs.itertuples()
    assert run.epoch_time_s == pytest.approx(STEPS * (0.3 + ring_s), rel=0.1)
    assert (run.simulated, run.oversubscribed, run.transport_used) == (True, False, "simulated")
    assert (run.wall_time_s > 0, np.isnan(run.startup_s)) == (True, True)
    assert (spies["warm_up"].call_count, spies["inputs"].call_count) == (0, 2)  # once for each part
    spans = Timeline.load(Path("out/runs", run.run_id, "timeline.json")).spans
    computing = [x.end - x.start for x in spans if (x.rank, x.activity) == (2, "compute")]
    assert sum(computing) == pytest.approx(0.6)


def test_runs_go_side_by_side_and_a_straggler_slows_the_server_less(simulate, monkeypatch):
    on_report, meeting = attempts.Attempts._on_report, threading.Barrier(3, timeout=60)

    def meet(self, report):
        if getattr(report, "steps", 0) == STEPS:
            meeting.wait()  # All three runs must be under way at once.
        on_report(self, report)

    monkeypatch.setattr(attempts.Attempts, "_on_report", meet)
    runs = simulate(
        workers=6,
        compile=True,
        timeline=1,
        algorithm="hierarchical",
        link={"mbit_per_s": [100, 1000], "ranks_per_host": 2, "host_mbit_per_s": 10000},
        compute={"step_ms": 10, "slow": {3: 4}},
        sweep={"strategy": ["ddp", "gossip", "parameter_server"]},
    ).set_index("strategy")
    assert (runs["status"] == "ok").all(), runs["error"].tolist()
    assert runs["compiled"].all()
    assert runs["algorithm_used"]["ddp"] == "hierarchical"
    assert runs["staleness"].notna().tolist() == [False, False, True]
    assert 3 < runs["staleness"]["parameter_server"] < 5
    assert runs["epoch_time_s"]["parameter_server"] < 0.5 * runs["epoch_time_s"]["ddp"]


def test_ctrl_c_stops_the_runs_and_they_go_on_to_the_same_bits_and_times(simulate, monkeypatch):
    settings = {"workers": 4, "strategy": "local_sgd", "compute": {"step_ms": 3, "jitter": 0.5}}
    settings |= {"algorithm": "halving", "sweep": {"epochs": [1, 4]}}
    on_report, stop = attempts.Attempts._on_report, hosts.Hosts.stop
    has_checkpoint, is_stopped = threading.Event(), threading.Event()

    def hold(self, report):
        if getattr(report, "steps", 0) == 2 * STEPS:
            has_checkpoint.set()
            assert is_stopped.wait(60)
        on_report(self, report)

    def interrupt(*_):
        assert has_checkpoint.wait(60)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(attempts.Attempts, "_on_report", hold)
        patch.setattr(hosts.Hosts, "stop", lambda self: (stop(self), is_stopped.set()))
        patch.setattr(Sweep, "_store", interrupt)
        with pytest.raises(KeyboardInterrupt):
            simulate(**settings)
    assert "checkpoint-000000020.safetensors" not in {x.name for x in Path("out").rglob("*")}
    resumed = simulate(**settings)
    expected = weights(resumed, 1)
    assert resumed["restarts"].tolist() == [1, 1]
    unbroken = simulate(fresh=True, **settings)
    assert impl.compare_parameters(weights(unbroken, 1), expected) == {}
    assert unbroken["training_time_s"].tolist() == resumed["training_time_s"].tolist()


def test_data_on_the_cluster_is_simulated_but_not_under_a_parameter_server(simulate):
    Path("parts").mkdir()
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(label=(X.sum(1) > 0).astype(int))
    for number in range(4):
        frame[number::4].to_parquet(f"parts/{number}.parquet")
    settings = {"dataset": "parts", "train_samples": "all", "workers": 5}
    assert simulate(**settings)["status"].tolist() == ["ok"]
    with pytest.raises(InputError, match=r"no rank can keep its own\. Give data in memory"):
        simulate(strategy="parameter_server", **settings)


def test_a_run_that_no_borrowed_worker_can_hold_is_refused_before_any_starts(simulate):
    with pytest.raises(InputError, match=r"on a worker of the cluster, 1000 simulated ranks need"):
        simulate(workers=1000, model={"name": "mlp", "hidden": [1000, 40000]})


def test_a_local_host_is_replaced_if_it_dies_and_few_ranks_are_checked(sweep, tmp_path):
    (marker := tmp_path / "marker").touch()
    Path("m.py").write_text(DIES_ONCE.format(marker=str(marker)))
    settings = "model=m.py:build", "transport=simulated", "workers=9", "compute.step_ms=1"
    (run,) = sweep(*settings, "compile=false").runs.itertuples()
    assert (run.status, run.restarts, run.parity) == ("ok", 1, "pass"), run.parity_detail
    assert run.parity_detail.endswith(ON_FEW)
    assert run.epoch_time_s == pytest.approx(0.016, rel=1e-3)


def test_local_hosts_are_as_many_as_there_is_memory_for(monkeypatch):
    monkeypatch.setattr(hosts, "room_on", lambda machine: 5e9)
    new_executor = mock.Mock(side_effect=lambda: mock.Mock(client=None))
    lender = hosts.Hosts(new_executor, limit=8)

    def wait_for_lease(need):
        with lender.lease(need, Supervisor()):
            pass

    with ThreadPoolExecutor(1) as thread:
        with lender.lease(2e9, first := Supervisor()), lender.lease(2e9, Supervisor()):
            wait_for_lease(0.5e9)
            waiting = thread.submit(wait_for_lease, 2e9)
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
            assert new_executor.call_count == 3
            lender.stop()
        with pytest.raises(DistributedError, match="stopped"):
            waiting.result(60)
    assert first.cancellation


def test_a_run_that_has_waited_long_still_waits_for_a_lost_worker(monkeypatch):
    clock, asked = mock.Mock(**{"monotonic.return_value": 1}), []
    monkeypatch.setattr(hosts, "time", clock)
    monkeypatch.setattr(hosts, "room_on", lambda machine: 5e9)

    def start(timeout):
        asked.append(timeout)
        if len(asked) == 2:
            raise DistributedError("The worker has not come back yet.")
        return mock.MagicMock()

    lender = hosts.Hosts(lambda: mock.Mock(**{"resize.return_value.start": start}), limit=1)
    lender._acquire(0, Supervisor())

    def wait(seconds):
        """Let an hour pass, and lose the busy host in the next wait."""
        if clock.monotonic() > 1:
            lender._hosts.clear()
        clock.monotonic.return_value = 3600

    monkeypatch.setattr(lender._changed, "wait", wait)
    with lender.lease(0, Supervisor()):
        assert len(asked) == 3
