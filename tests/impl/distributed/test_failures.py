import errno
import os
import signal
import sys
import threading
import time
from unittest import mock

import psutil
import pytest

import impl
import impl.distributed as dist
from impl.distributed.launcher import watch
from impl.distributed.launcher.pool import Pool
from impl.distributed.spawning import in_group

transports = pytest.mark.parametrize("transport", ["shm", "dask"])

DISAGREEMENTS = {
    "shape": (
        lambda odd: dist.all_reduce(impl.ones(1 if odd else 4)),
        r"\(4,\).*2 passed .*\(1,\)",
    ),
    "same size": (lambda odd: dist.all_reduce(impl.ones((2, 3) if odd else (3, 2))), r"\(2, 3\)"),
    "dtype": (lambda odd: dist.all_reduce(impl.tensor(1 if odd else 1.0)), "float32.*int64"),
    "op": (lambda odd: dist.all_reduce(impl.ones(1), list(dist.ReduceOp)[odd]), "op=avg"),
    "root": (lambda odd: dist.broadcast(impl.ones(1), 2 if odd else 0), "src=0.*src=2"),
    "kind": (lambda odd: dist.barrier() if odd else dist.all_reduce(impl.ones(1)), "barrier #2"),
}


@transports
@pytest.mark.parametrize("what", DISAGREEMENTS)
def test_a_disagreement_names_both_calls(on_ranks, transport, what):
    call, message = DISAGREEMENTS[what]

    def work(rank):
        dist.barrier()
        call(rank == 2)

    with pytest.raises(dist.RankError, match=f"#2: ranks disagree.*{message}.*test_failures.py:"):
        on_ranks(3, work, transport=transport)


@transports
def test_an_exception_arrives_with_its_ranks_traceback(on_ranks, transport):
    def work(rank):
        if rank == 1:
            raise KeyError("planted")
        dist.barrier()

    with pytest.raises(dist.RankError) as caught:
        on_ranks(3, work, transport=transport)
    message = str(caught.value)
    assert caught.value.rank == 1
    assert message.startswith("Rank 1 raised KeyError: 'planted'")
    assert 'test_failures.py", line' in message
    assert 'raise KeyError("planted")' in message
    assert "Rank 0" not in message
    assert on_ranks(3, lambda rank: dist.barrier() or rank, transport=transport) == [0, 1, 2]


@transports
def test_a_rank_that_returns_early_is_named(on_ranks, transport):
    with pytest.raises(
        dist.RankError, match=r"barrier #1 at .*: rank 1 returned without"
    ) as caught:
        on_ranks(3, lambda rank: rank == 1 or dist.barrier(), transport=transport)
    assert caught.value.rank == 1


@transports
def test_a_late_rank_is_named_at_the_deadline(on_ranks, transport, tmp_path):
    def work(rank):
        if rank < 2:
            try:
                dist.barrier()
            finally:
                (tmp_path / "gave up").touch()
        while not (tmp_path / "gave up").exists():
            time.sleep(0.05)

    on_ranks(3, lambda rank: None)  # loads the kernels, which the short deadline leaves no time for
    with pytest.raises(dist.RankError, match=r"^Rank 2 kept the others .* waited 2 s") as caught:
        on_ranks(3, work, transport=transport, timeout=2)
    assert caught.value.rank == 2


@transports
def test_a_group_is_unusable_after_a_failed_collective(on_ranks, transport):
    def work(rank):
        try:
            dist.all_reduce(impl.ones(rank + 1))
        except dist.CollectiveError:
            dist.barrier()

    with pytest.raises(dist.RankError, match="unusable since all_reduce #1 failed"):
        on_ranks(2, work, transport=transport)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda rank: sys.exit(3), "SystemExit: 3"),
        (lambda rank: threading.Lock(), "cannot be sent.*lock"),
        (lambda rank: dist.broadcast(impl.ones(1), 2), "src must be 0 to 1"),
        (lambda rank: dist.all_reduce([1.0]), "takes an impl.Tensor"),
        (lambda rank: dist.all_reduce(impl.tensor(1), dist.ReduceOp.AVG), "needs floating"),
    ],
)
def test_other_failures_are_reported(on_ranks, work, message):
    with pytest.raises(dist.RankError, match=message):
        on_ranks(2, work)


def test_without_shared_memory_auto_falls_back_and_shm_says_why(pool):
    def work(job, transport):
        full = OSError(errno.ENOSPC, "No space left on device")
        with mock.patch("impl.distributed.transports.shm.create_segment", side_effect=full):
            return in_group(job, lambda rank: dist.barrier() or dist.get_backend(), (), transport)

    assert pool.run(work, ("auto",), 2) == ["dask", "dask"]
    with pytest.raises(dist.RankError, match=r"No space left.*use the transport dask"):
        pool.run(work, ("shm",), 2)


def test_the_shared_file_is_gone_once_the_group_has_formed(pool):
    def work(job):
        return in_group(job, lambda rank: dist.barrier() or job.scratch_file.exists(), (), "shm")

    assert pool.run(work, (), 2) == [False, False]


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 died"),
        (lambda: time.sleep(600), "(?s)waited 3 s for rank 1.*Rank 1 was still busy"),
    ],
)
def test_a_pool_replaces_workers_that_were_lost(fate, message):
    def work(rank):
        fate() if rank else dist.barrier()

    with Pool(2) as pool:
        before = pool.run(lambda job: os.getpid(), (), 2)
        with pytest.raises(dist.RankError, match=message):
            pool.run(in_group, (work, (), "dask"), 2, timeout=3)
        assert not set(before) & set(pool.run(lambda job: os.getpid(), (), 2))


def test_a_worker_that_died_between_jobs_costs_no_job():
    with Pool(2) as pool:
        victim = psutil.Process(pool.run(lambda job: os.getpid(), (), 2)[1])
        victim.kill()
        while pool._workers.all_alive():
            time.sleep(0.05)
        assert pool.run(lambda job: job.rank, (), 2) == [0, 1]


def test_a_frozen_rank_is_named_though_nobody_waits_for_it(monkeypatch):
    monkeypatch.setattr(watch, "SILENCE_S", 4)
    with pytest.raises(dist.RankError, match="Rank 0 is frozen"):
        dist.spawn(lambda rank: os.kill(os.getpid(), signal.SIGSTOP), timeout=1)
