"""The driver's side: workers with one actor each, which run one job after another."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from impl.distributed.launcher import scratch
from impl.distributed.launcher.actor import Shared
from impl.distributed.launcher.borrowed import BorrowedWorkers, Needs, host_of
from impl.distributed.launcher.connecting import is_encrypted
from impl.distributed.launcher.crew import Crew
from impl.distributed.launcher.job import DEFAULT_TIMEOUT_S, Plan
from impl.distributed.launcher.local import LocalWorkers
from impl.distributed.launcher.machines import Machine
from impl.distributed.launcher.packing import pack
from impl.distributed.launcher.watch import OnReport

R = TypeVar("R")


class Workers(Protocol):
    borrowed: bool
    crew: Crew
    addresses: list[str]  # by rank, as is the next
    machines: list[Machine]

    def all_alive(self) -> bool: ...

    def close(self) -> None: ...


class Pool:
    """Gets its workers for the first job, and again whenever one is lost or left busy.

    It starts them itself, unless it is given the client of a cluster to borrow them from.
    """

    def __init__(self, size: int, client: Any = None, needs: Needs | None = None) -> None:
        self.size = size
        self._client, self._needs = client, needs or Needs()
        self._shared: dict[Shared, Any] = {}
        self._workers: Workers | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def start(self, timeout: float = DEFAULT_TIMEOUT_S) -> Workers:
        """`timeout` is how long to wait for borrowed workers that another job holds."""
        if not (self._workers and self._workers.all_alive()):
            self.close()
            self._sent: set[tuple[int, Shared]] = set()
            if self._client is None:
                self._workers = LocalWorkers(self.size)
            else:
                self._workers = BorrowedWorkers(self._client, self.size, timeout, self._needs)
        return self._workers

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
        workers = self.start(timeout)
        plan = Plan(
            tuple(map(host_of, workers.addresses[:nprocs])),
            timeout,
            borrowed=workers.borrowed,
            threaded=are_threads(workers),
            encrypted=is_encrypted(workers.addresses[0]),
        )
        # Our own workers inherit the terminal, but not a notebook's cell.
        forward_output = workers.borrowed or sys.stdout is not sys.__stdout__
        try:
            for arg in args:
                if isinstance(arg, Shared):
                    self._send_once(workers.crew, arg, range(nprocs))
            return workers.crew.run(plan, packed, forward_output, on_report)
        finally:
            try:
                if not workers.crew.is_idle:
                    self.close()
            finally:
                scratch.clear(plan.name)

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def _send_once(self, crew: Crew, handle: Shared, ranks: range) -> None:
        if lacking := [rank for rank in ranks if (rank, handle) not in self._sent]:
            crew.ask(lacking, "keep", handle, pack(self._shared[handle]))
            self._sent.update((rank, handle) for rank in lacking)


def are_threads(workers: Workers) -> bool:
    """Whether some worker shares its process with another, or with the driver."""
    processes = {Machine.here().process, *(each.process for each in workers.machines)}
    return workers.borrowed and len(processes) <= len(workers.machines)
