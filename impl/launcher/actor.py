"""The worker's side of a job: the long-lived Dask actor that runs one rank.

The job's function runs on a thread of its own, and every method is `async`, so the worker goes on
serving both this actor and its other users. Functions and results are sent as bytes, so that a
failure to unpickle one is reported like any other failure.
"""

import asyncio
import contextlib
import gc
import io
import itertools
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from distributed import get_worker
from distributed.worker import WORKER_ANY_RUNNING

from impl import devices, usercode
from impl.launcher import garbage
from impl.launcher.job import Job, Plan, interrupt
from impl.launcher.keeping import KeptValue, Location
from impl.launcher.messages import HEARTBEAT_S, Failure, Message, Question, Returned
from impl.launcher.packing import unpack
from impl.launcher.parcels import CHUNK_BYTES, Parcel, Receiver, parts_in
from impl.launcher.process import empty_gpu_caches, once_per_process, output_sent_to, state_restored
from impl.launcher.rpc import ActorAddress

_INTERRUPT_AFTER_S = 1  # how long an aborted rank gets to stop before it is interrupted


@dataclass(frozen=True)
class DataHandle:
    """A handle in a job's arguments for a value that each worker keeps between jobs."""

    name: str
    is_fresh: bool = False  # whether each job gets the value as it was sent


class RankActor:
    """Reserves one worker for a driver, and runs that driver's jobs there one at a time.

    The driver calls `claim` once, then `prepare` and `run` for each job, and `release` at the end.
    During a job it fetches messages with `poll`, and sends commands with `execute` and `answer`.
    """

    # These are set by `claim` and `prepare`, since they cannot be pickled on the driver.
    _worker: Any
    _released: asyncio.Event
    _outbox: asyncio.Queue[Iterator[bytes]]  # each message's chunks
    _unsent: Iterator[bytes]  # those of the message that is under way
    _answer: Receiver

    def __init__(self) -> None:
        self._kept: dict[str, KeptValue] = {}
        self._modules: tuple[usercode.Source, ...] = ()
        self._job: Job | None = None
        self._thread: threading.Thread | None = None
        self._holding: asyncio.Task[None] | None = None

    async def claim(self, key: str, holder: str) -> bool:
        """Reserve the worker, or return False if another actor has reserved it.

        `key` is this actor's Dask key. `holder` describes our driver to others who want the worker.
        """
        self._worker = get_worker()
        if hasattr(self._worker, "rankwise_holder"):
            return False
        self._worker.rankwise_holder, self._released = holder, asyncio.Event()
        self._holding = asyncio.create_task(self._hold_worker(key))
        return True

    async def release(self) -> None:
        """Give the worker back, and wait a moment for a running rank to stop."""
        if self._holding:
            self._released.set()
            await asyncio.wait([self._holding], timeout=_INTERRUPT_AFTER_S)

    async def set_user_modules(self, modules: bytes) -> None:
        """Store the pickled sources of the user's modules, so that jobs can import them."""
        self._modules = unpack(modules)

    async def keep(
        self, name: str, size: int, locations: list[Location]
    ) -> tuple[bool, Location | None]:
        """Make room for a value of `size` bytes, in place of any other of that name.

        `locations` are where other workers keep it. Return whether this one can use none of those,
        and so needs `store_chunk`, and where it keeps the value itself.
        """
        if name in self._kept:
            garbage.thaw()
        self._kept[name] = kept = KeptValue(size, locations)
        return kept.is_empty, kept.location

    async def store_chunk(self, name: str, chunk: bytes) -> None:
        """Store one chunk of the value that `keep` has made room for."""
        self._kept[name].add(chunk)

    async def prepare(self, rank: int, plan: Plan, peers: list[ActorAddress]) -> None:
        """Create the rank's `Job`, so that it can receive from its peers.

        The driver prepares every rank before it lets any of them run.
        """
        loop, locks = asyncio.get_running_loop(), [asyncio.Lock() for _ in peers]
        self._outbox = outbox = asyncio.Queue[Iterator[bytes]]()
        self._unsent, self._answer = iter(()), Receiver()

        async def deliver(peer: int, content: bytes) -> None:
            """Append `content` to our inbox on the peer's actor."""
            async with locks[peer]:  # Concurrent calls could overtake each other.
                await peers[peer].call(self._worker, "deliver", plan.name, rank, content)

        def post(peer: int, content: bytes) -> Future[None]:
            """Start a delivery from the rank's thread, and return its future."""
            receipt = asyncio.run_coroutine_threadsafe(deliver(peer, content), loop)
            receipt.add_done_callback(lambda _: job.announce())
            return receipt

        def tell(message: Message) -> None:
            """Queue a message for the driver's next `poll`. Any thread may call this."""
            # Only after these two does a rank leave its arrays alone while they are sent.
            chunks = Parcel(message, snapshot=not isinstance(message, Question | Returned)).chunks()
            if isinstance(message, Question):  # An abort ends the wait, and nobody will answer.
                chunks = itertools.takewhile(lambda _: not job.aborted, chunks)
            with contextlib.suppress(RuntimeError):  # The worker has closed.
                loop.call_soon_threadsafe(outbox.put_nowait, chunks)

        self._job = job = Job(rank, plan, post, tell)

    async def run(self, packed: bytes, forward_output: bool) -> None:
        """Run the pickled function on a new thread, and return when it has ended.

        The outcome reaches the driver as a message. This call stays pending during the job so that
        the driver notices at once if the worker dies.
        """
        ended: Future[None] = Future()
        ended.set_running_or_notify_cancel()

        def main(job: Job) -> None:
            """Run the rank, and queue its result or its failure for the driver."""
            try:
                with once_per_process("job", state_restored):
                    job.tell(Returned(self._call_function(job, packed, forward_output)))
            except BaseException as error:  # SystemExit too
                job.tell(Failure.from_error(job.rank, error))
            finally:
                ended.set_result(None)
                if job.plan.borrowed:
                    empty_gpu_caches()

        self._thread = threading.Thread(target=main, args=(self._job,), name="rank", daemon=True)
        self._thread.start()
        await asyncio.wrap_future(ended)

    async def poll(self) -> list[bytes]:
        """Return the next chunks of the messages for the driver, waiting up to `HEARTBEAT_S`.

        An empty list is a sign of life.
        """
        chunks, size, outbox = list[bytes](), 0, self._outbox
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                while size < CHUNK_BYTES:
                    if chunk := next(self._unsent, None):
                        chunks.append(chunk)
                        size += len(chunk)
                        continue
                    self._unsent = iter(())  # This lets go of the message's memory.
                    if chunks and outbox.empty():
                        break
                    self._unsent = await outbox.get()
        return chunks

    async def deliver(self, job_name: str, source: int, content: bytes) -> None:
        """Put bytes from rank `source` in its inbox, unless they are for an earlier job."""
        if self._job and job_name == self._job.plan.name:
            self._job.deliver(source, content)

    async def execute(self, job_name: str, command: bytes) -> None:
        """Pass a pickled command from the driver to the job, unless it is for an earlier one."""
        if self._job and job_name == self._job.plan.name:
            self._job.execute(unpack(command))

    async def answer(self, job_name: str, chunk: bytes) -> bool:
        """Take the next chunk of the driver's `Answer`. Return whether the job still wants it."""
        if not self._job or job_name != self._job.plan.name or self._job.aborted:
            return False
        if memory := self._answer.add(chunk):
            self._job.execute(unpack(*parts_in(memory)))
        return True

    def _call_function(self, job: Job, packed: bytes, forward_output: bool) -> Any:
        """Unpickle the job's function and arguments, call it, and return its result."""
        devices.this_thread.local_rank = job.local_rank  # Unpickling a tensor needs this.
        if not job.plan.borrowed:
            garbage.freeze_libraries()
        usercode.make_importable(self._modules)
        with garbage.collection_paused():
            function, args = unpack(packed)
        args = [self._kept_value(arg) if isinstance(arg, DataHandle) else arg for arg in args]
        if not job.plan.borrowed and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # so that a kill loses no output
        try:
            with output_sent_to(job.tell) if forward_output else contextlib.nullcontext():
                return function(job, *args)
        finally:  # Workers exit without flushing.
            sys.stdout.flush()
            sys.stderr.flush()

    def _kept_value(self, handle: DataHandle) -> Any:
        """Return the value that `handle` stands for."""
        kept = self._kept[handle.name]
        return kept.fresh() if handle.is_fresh else kept.value

    async def _hold_worker(self, key: str) -> None:
        """Keep the worker reserved while it is needed, then stop any rank and free the worker.

        The reservation ends on `release`, when the worker closes, or when Dask drops this actor
        because the driver is gone.
        """
        worker = self._worker
        while key in worker.state.actors and worker.status in WORKER_ANY_RUNNING:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._released.wait(), 1)
                break
        if self._job and self._thread:
            self._job.abort("The driver has stopped the job.")
            self._worker.rankwise_holder += ", whose rank has been told to stop"
            await asyncio.to_thread(self._thread.join, _INTERRUPT_AFTER_S)
            while self._thread.is_alive():
                interrupt(self._thread)
                await asyncio.to_thread(self._thread.join, _INTERRUPT_AFTER_S)
        was_borrowed = bool(self._job and self._job.plan.borrowed)
        had_data = bool(self._kept)
        self._job, self._kept = None, {}
        try:
            if was_borrowed and had_data:  # A model lies in reference cycles, and holds its data.
                await asyncio.to_thread(gc.collect)
            if was_borrowed:  # The values that were kept between jobs may have been on a GPU.
                await asyncio.to_thread(empty_gpu_caches)
        finally:
            del self._worker.rankwise_holder
