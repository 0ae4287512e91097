"""The driver's hold on some workers: an actor on each, which keeps other jobs off it."""

import functools
import getpass
import os
import pickle
import secrets
import socket
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any

from impl.distributed.errors import DistributedError, UnsendableError, WorkerLostError
from impl.distributed.launcher import rpc
from impl.distributed.launcher.actor import RankActor
from impl.distributed.launcher.job import Plan
from impl.distributed.launcher.messages import Blame, Failure, Message, Returned
from impl.distributed.launcher.packing import PackingError, pack, unpack
from impl.distributed.launcher.watch import Supervisor, Watch

_RELEASE_S = 2
_LOOK_S = 0.5


class Crew:
    def __init__(self, client: Any, workers: Sequence[str]) -> None:
        self._client = client
        self._calls: set[futures.Future[Any]] = set()
        self.is_idle = True  # false once a rank may be lost or still running
        # As bytes, so that the scheduler does not need this package.
        actor, name = pickle.dumps(RankActor()), f"rankwise-{secrets.token_hex(8)}"
        self._actors = [rpc.ActorAddress(w, f"{name}-{rank}") for rank, w in enumerate(workers)]
        self._creations = [  # an actor lives as long as the future that made it
            client.submit(pickle.loads, actor, key=key, workers=[worker], actor=True, priority=1000)
            for worker, key in self._actors
        ]

    def claim(self, seconds: float) -> bool:
        """Whether all the workers were there and free. Their tasks may hold us up for `seconds`."""
        deadline = time.monotonic() + seconds
        for actor, creation in zip(self._actors, self._creations, strict=True):
            if not self._is_created(actor.worker, creation, deadline, seconds):
                return False
        # In one order, or two jobs that each got half would both give way.
        order = sorted(range(len(self._actors)), key=self._actors.__getitem__)
        return all(self.ask([r], "claim", self._actors[r].key, _holder())[0] for r in order)

    def release(self) -> None:
        """Ranks that still run are stopped. A worker that does not answer finds out by itself."""
        with suppress(RuntimeError):  # the client's loop has closed
            ranks = range(len(self._actors))
            futures.wait([self._call(rank, "release") for rank in ranks], _RELEASE_S)
            for call in list(self._calls):
                call.cancel()
        for creation in self._creations:
            creation.release()

    def ask(self, ranks: Iterable[int], method: str, *args: Any) -> list[Any]:
        """Make the same short call on each rank."""
        return self._answers({rank: self._call(rank, method, *args) for rank in ranks})

    def run(
        self, plan: Plan, packed: bytes, forward_output: bool, supervisor: Supervisor | None
    ) -> list[Any]:
        ranks = range(len(plan.hosts))
        peers = self._actors[: len(ranks)]
        self._answers({rank: self._call(rank, "prepare", rank, plan, peers) for rank in ranks})
        watch = Watch(
            len(ranks),
            lambda rank, order: self._call(rank, "obey", plan.name, pack(order)),
            max(plan.timeout, rpc.SILENCE_S),
            supervisor,
        )

        def check_on(rank: int, call: futures.Future[Any]) -> None:
            if not call.cancelled() and (error := call.exception()):
                watch.messages.put((rank, Failure.loss(rank, self._loss(rank, error))))

        async def listen(rank: int) -> None:
            message: Message | None = None
            while not isinstance(message, Returned | Failure):
                watch.messages.put((rank, None))
                for told in await self._actors[rank].call(self._client, "listen"):
                    message = _unpack(rank, told)
                    watch.messages.put((rank, message))
                    if isinstance(message, Returned | Failure):
                        break

        self.is_idle = False
        try:
            for rank in ranks:
                running = self._call(rank, "run", packed, forward_output)
                for call in (running, self._track(rpc.start(self._client, listen(rank)))):
                    call.add_done_callback(functools.partial(check_on, rank))
            return watch.results()
        finally:
            self.is_idle = watch.all_ended

    def _is_created(self, worker: str, creation: Any, deadline: float, seconds: float) -> bool:
        """Wait for an actor. False if its worker has left, whose return Dask would wait for."""
        while True:
            with suppress(TimeoutError):
                if not (error := creation.exception(_LOOK_S)):
                    return True
                break
            if worker not in self._client.nthreads():
                return False
            if time.monotonic() > deadline:
                error = f"it did not answer, or had no free thread, for {seconds:g} s"
                break
        raise DistributedError(f"the worker at {worker} cannot host a rank: {error}")

    def _call(self, rank: int, method: str, *args: Any) -> futures.Future[Any]:
        call = self._actors[rank].call(self._client, method, *args)
        return self._track(rpc.start(self._client, call))

    def _track(self, call: futures.Future[Any]) -> futures.Future[Any]:
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    def _answers(self, calls: dict[int, futures.Future[Any]]) -> list[Any]:
        answers = []
        for rank, call in calls.items():
            try:
                answers.append(call.result(rpc.SILENCE_S))
            except Exception as error:
                self.is_idle = False
                raise WorkerLostError(self._loss(rank, error), rank) from None
        return answers

    def _loss(self, rank: int, error: BaseException) -> str:
        worker = self._actors[rank].worker
        if self._client.status != "running":
            return f"Rank {rank} is out of reach: the connection to the scheduler is lost."
        if isinstance(error, OSError) and not isinstance(error, TimeoutError):
            return (
                f"Rank {rank} died: its worker at {worker} crashed, was cut off or was killed, "
                "perhaps for lack of memory."
            )
        return f"Rank {rank} at {worker} did not answer: {error!r}"


def _unpack(rank: int, packed: bytes) -> Message:
    try:
        return unpack(packed)
    except PackingError as error:
        summary = f"Rank {rank} sent what cannot be unpickled: {error.__cause__!r}"
        return Failure(rank, Blame.LOST, summary, error=UnsendableError)


def _holder() -> str:
    """How a job that finds the worker taken is told about this one."""
    user = "someone"
    with suppress(OSError, KeyError):
        user = getpass.getuser()
    program = Path(sys.argv[0] if sys.argv else "").name
    return (
        f"{user}@{socket.gethostname()} "
        f"(process {os.getpid()}, {program or 'python'}, since {time.strftime('%H:%M:%S %Z')})"
    )
