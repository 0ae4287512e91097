"""The long-lived Dask actor that is one rank.

Plain methods share one thread, which `run` occupies. All others are `async`, so that they are
served meanwhile. Functions and results travel as bytes, so that a failure to unpickle one is
reported like any other.
"""

import asyncio
import contextlib
import pickle
import sys
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import get_worker

from impl.distributed.launcher.job import Job
from impl.distributed.launcher.outcomes import Failure, Report, Returned
from impl.distributed.launcher.packing import pack
from impl.distributed.launcher.rpc import ActorAddress

HEARTBEAT_S = 5


@dataclass(frozen=True)
class Shared:
    """Stands in a job's arguments for a value that each rank keeps between jobs."""

    key: int


class RankActor:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._shared: dict[Shared, Any] = {}

    async def keep(self, handle: Shared, packed: bytes) -> None:
        self._shared[handle] = pickle.loads(packed)

    async def prepare(self, ranks: list[ActorAddress], timeout: float, scratch_file: Path) -> None:
        """Open the inboxes. Every rank has done so before any of them runs."""
        rank, worker, loop = self._rank, get_worker(), asyncio.get_running_loop()
        outbox: asyncio.Queue[bytes] = asyncio.Queue()

        def post(peer: int, header: bytes, content: bytes) -> Future[None]:
            call = ranks[peer].call(worker, "deliver", job.name, rank, header, content)
            call.add_done_callback(lambda _: job.announce())
            return call

        def tell(message: Report | Returned | Failure) -> None:
            loop.call_soon_threadsafe(outbox.put_nowait, pack(message))

        job = Job(rank, len(ranks), timeout, scratch_file, post, lambda v: tell(Report(v)))
        self._job, self._outbox, self._tell = job, outbox, tell

    def run(self, packed: bytes) -> None:
        """Run the job's function. Its outcome is the last message that `listen` returns."""
        try:
            function, args = pickle.loads(packed)
            args = [self._shared[arg] if isinstance(arg, Shared) else arg for arg in args]
            try:
                result = function(self._job, *args)
            finally:  # workers exit without flushing
                sys.stdout.flush()
                sys.stderr.flush()
            self._tell(Returned(result))
        except BaseException as error:  # SystemExit too
            self._tell(Failure.of(self._rank, error))

    async def listen(self) -> bytes | None:
        """The next message for the driver, or None as a sign of life."""
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self._outbox.get(), HEARTBEAT_S)
        return None

    # These three name their job, since one may arrive after the next job has begun.

    async def deliver(self, job_name: str, source: int, header: bytes, content: bytes) -> None:
        if job_name == self._job.name:
            self._job.inboxes[source].append((header, content))
            self._job.announce()

    async def note_return(self, job_name: str, peer: int) -> None:
        if job_name == self._job.name:
            self._job.returned |= {peer}
            self._job.announce()

    async def abort(self, job_name: str) -> None:
        if job_name == self._job.name:
            self._job.aborted = True
            self._job.announce()
