"""The driver's side: workers with one actor each, which run one job after another."""

import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, Self, TypeVar

from impl.distributed.errors import DistributedError
from impl.distributed.launcher.actor import RankActor, Shared
from impl.distributed.launcher.cluster import LocalWorkers
from impl.distributed.launcher.job import DEFAULT_TIMEOUT_S
from impl.distributed.launcher.outcomes import Blame, rank_error
from impl.distributed.launcher.packing import pack
from impl.distributed.launcher.rpc import ActorAddress
from impl.distributed.launcher.watch import SILENCE_S, OnReport, ask, watch

R = TypeVar("R")


class Pool:
    """Starts its workers for the first job, and again whenever one is lost or left busy."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._shared: dict[Shared, Any] = {}
        self._workers: LocalWorkers | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def share(self, value: Any) -> Shared:
        """A stand-in for `value` in `run`'s arguments. Each worker is sent the value only once."""
        handle = Shared(len(self._shared))
        self._shared[handle] = value
        return handle

    def run(
        self,
        function: Callable[..., R],
        args: Sequence[Any],
        nprocs: int,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        on_report: OnReport = lambda rank, value: None,
    ) -> list[R]:
        """Call `function(job, *args)` on the first `nprocs` workers; return what each returned."""
        if not 1 <= nprocs <= self.size:
            raise ValueError(f"a pool of {self.size} workers cannot run {nprocs} ranks")
        packed = pack((function, args))
        scratch_file = _memory_folder() / f"rankwise-{secrets.token_hex(16)}"
        ranks, reusable = range(nprocs), False
        try:
            self._start()
            for arg in args:
                if isinstance(arg, Shared):
                    self._send_once(arg, ranks)
            ask(self._call, ranks, "prepare", self._actors[:nprocs], timeout, scratch_file)
            results, failures = watch(
                self._call, ranks, scratch_file.name, packed, timeout, on_report
            )
            reusable = all(each.blame not in (Blame.LOST, Blame.STUCK) for each in failures)
        finally:
            try:
                if not reusable:
                    self._stop(busy=True)
            finally:
                scratch_file.unlink(missing_ok=True)
        if failures:
            raise rank_error(failures)
        return [results[rank] for rank in ranks]

    def close(self) -> None:
        self._stop(busy=False)

    def _stop(self, *, busy: bool) -> None:
        if self._workers:
            self._workers.close(busy=busy)
            self._workers = None

    def _start(self) -> None:
        if self._workers and self._workers.all_alive():
            return
        self.close()
        self._workers = workers = LocalWorkers(self.size)
        self._sent: set[tuple[int, Shared]] = set()
        self._creations = [  # an actor lives as long as the future that made it
            workers.client.submit(RankActor, rank, actor=True, workers=[address], pure=False)
            for rank, address in enumerate(workers.addresses)
        ]
        self._actors = []
        for address, creation in zip(workers.addresses, self._creations, strict=True):
            try:
                error = creation.exception(SILENCE_S)
            except TimeoutError:
                error = f"no answer in {SILENCE_S} s"
            if error:
                raise DistributedError(f"the worker at {address} cannot host a rank: {error}")
            self._actors.append(ActorAddress(address, creation.key))

    def _call(self, rank: int, method: str, *args: Any) -> futures.Future[Any]:
        assert self._workers
        return self._actors[rank].call(self._workers.client, method, *args)

    def _send_once(self, handle: Shared, ranks: range) -> None:
        if lacking := [rank for rank in ranks if (rank, handle) not in self._sent]:
            ask(self._call, lacking, "keep", handle, pack(self._shared[handle]))
            self._sent.update((rank, handle) for rank in lacking)


def _memory_folder() -> Path:
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
