"""The `nccl` transport: collectives between GPUs, queued behind the work that fills their arrays.

Ranks compare headers on the host first, so NCCL is only ever given calls that all have entered. It
has no deadline of its own, and a thread stands guard over it.
"""

import base64
import collections
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from impl.backend import Array, gpus
from impl.backend.memory import device_of
from impl.devices import device
from impl.distributed.errors import CollectiveError
from impl.distributed.header import Header
from impl.distributed.reduction import ReduceOp
from impl.distributed.wire import Wire

Share = Callable[[str], list[str]]  # from this rank's short note to every rank's

_TYPES = {"bool": "UINT8"}  # NCCL's names for the others are NumPy's
_OPS = {ReduceOp.PRODUCT: "PROD"}
_LOOK_S = 0.1
_PROBLEM = "!"


class NcclUnavailableError(Exception):
    """Raised on every rank alike."""


def connect(
    wire: Wire, rank: int, share: Share, place: device, call: Header, timeout: float
) -> Any:
    """A communicator of the group whose ranks all call this."""
    obstacle = gpus.nccl_obstacle()
    if (crowd := len(wire.job.local_ranks)) > gpus.count():  # even if this group's have their own
        obstacle = f"{crowd} ranks share {gpus.count()} GPU(s)"
    cards = _unless_problem(share(_PROBLEM + obstacle if obstacle else gpus.identity(place)))
    if len(set(cards)) < len(cards):
        raise NcclUnavailableError(f"{len(cards)} ranks share {len(set(cards))} GPU(s)")
    from cupy.cuda import nccl

    if all(host.startswith("127.") for host in wire.job.plan.hosts):  # or it takes the network's
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")

    def begin() -> str:
        return "" if rank else base64.b64encode(nccl.get_unique_id()).decode()

    def join(name: str) -> Any:
        gpus.activated(place)
        return nccl.NcclCommunicator(len(cards), base64.b64decode(name), rank)

    def together(step: Callable[..., Any], *args: str) -> tuple[Any, list[str]]:
        """On another thread, since it blocks for as long as a peer stays away."""
        wire.waiter.wait_for_thread(done := _in_background(step, *args), call, timeout)
        result = _PROBLEM + str(done.exception()) if done.exception() else done.result()
        return result, _unless_problem(share(result if isinstance(result, str) else ""))

    return together(join, together(begin)[1][0])[0]


@dataclass
class _Queued:
    call: Header
    timeout: float
    end: Any = None  # a CUDA event

    @property
    def is_done(self) -> bool:
        return self.end is not None and self.end.done


class Nccl:
    """The collectives take what those of `routes.py` do: contiguous arrays, read and written."""

    def __init__(self, wire: Wire, rank: int, communicator: Any, place: device) -> None:
        import cupy.cuda.nccl

        self._cuda, self._nccl, self._communicator = cupy.cuda, cupy.cuda.nccl, communicator
        self._job, self._rank, self._place = wire.job, rank, place
        self._under_way: collections.deque[_Queued] = collections.deque()
        self._spoilt = gpus.kernels().checks.spoilt
        self._closing = threading.Event()
        self._guard = threading.Thread(target=self._stand_guard, name="rankwise-nccl", daemon=True)
        self._guard.start()

    def queue(
        self,
        collective: Callable[..., None],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        call: Header,
        timeout: float,
    ) -> None:
        for place in {device_of(each) for each in (*inputs, *outputs)} - {self._place}:
            raise ValueError(
                f"this rank joined NCCL with {self._place}, but a tensor is on {place}"
            )
        gpus.activated(self._place)
        # Guarded from now, since NCCL connects to its peers while it queues a first call.
        self._under_way.append(queued := _Queued(call, timeout))
        self._nccl.groupStart()
        try:
            collective(self, inputs, outputs)
        finally:
            self._nccl.groupEnd()
        queued.end = self._cuda.get_current_stream().record()

    def all_reduce(self, _: Sequence[Array], outputs: Sequence[Array], op: ReduceOp) -> None:
        if (array := outputs[0]).size:
            pointer, how = array.data.ptr, self._reduction(array, op)  # type: ignore[attr-defined]
            self._communicator.allReduce(pointer, pointer, *how, self._stream())

    def broadcast(self, inputs: Sequence[Any], outputs: Sequence[Any], root: int) -> None:
        source, target = (inputs or outputs)[0], (outputs or inputs)[0]
        if target.size:
            form = target.nbytes, self._nccl.NCCL_UINT8
            self._communicator.broadcast(
                source.data.ptr, target.data.ptr, *form, root, self._stream()
            )

    def reduce(
        self, inputs: Sequence[Any], outputs: Sequence[Any], root: int, op: ReduceOp
    ) -> None:
        source = (inputs or outputs)[0]
        target = outputs[0] if root == self._rank else source  # which only the root writes to
        if source.size:
            how = self._reduction(source, op)
            self._communicator.reduce(source.data.ptr, target.data.ptr, *how, root, self._stream())

    def all_gather(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """A broadcast from each rank, since their sizes may differ. NCCL runs them as one."""
        for root, output in enumerate(outputs):
            self.broadcast(inputs if root == self._rank else (), [output], root)

    def reduce_scatter(
        self, inputs: Sequence[Array], outputs: Sequence[Array], op: ReduceOp
    ) -> None:
        for root, part in enumerate(inputs):
            self.reduce([part], outputs, root, op)

    def finish(self) -> None:
        """Wait for what is queued, and leave in good order."""
        gpus.activated(self._place).synchronize()
        self._dismiss_guard()
        self._communicator.destroy()

    def close(self) -> None:
        self._dismiss_guard()
        self._communicator.abort()  # which does nothing after `finish`
        self._spoilt.pop(self._place.index, None)

    def _dismiss_guard(self) -> None:
        self._closing.set()
        self._guard.join()

    def _reduction(self, array: Array, op: ReduceOp) -> tuple[int, int, int]:
        op = ReduceOp.MAX if array.dtype == bool and op is ReduceOp.SUM else op  # or 1 + 1 were 2
        names = _TYPES.get(array.dtype.name, array.dtype.name.upper()), _OPS.get(op, op.name)
        kind, how = (getattr(self._nccl, f"NCCL_{each}") for each in names)
        return array.size, kind, how

    def _stream(self) -> int:
        return self._cuda.get_current_stream().ptr

    def _stand_guard(self) -> None:
        """Aborting frees a rank that waits for its GPU, with values that were never reduced."""
        gpus.activated(self._place)
        job, since = self._job, time.monotonic()
        while not (self._closing.wait(_LOOK_S) or job.aborted):
            try:
                self._communicator.check_async_error()
                while self._under_way and self._under_way[0].is_done:
                    self._under_way.popleft()
                    since = time.monotonic()
            except RuntimeError as error:
                job.fail(f"NCCL has failed on rank {job.rank}: {error}.")
                break
            if not self._under_way:
                since = time.monotonic()
            elif time.monotonic() - since > (oldest := self._under_way[0]).timeout:
                job.fail(
                    f"{oldest.call.place}: the GPU of rank {job.rank} has not finished it after "
                    f"{oldest.timeout:g} s. If that is slow rather than stuck, raise the timeout."
                )
                break
        if not self._closing.is_set():
            cause = f"the job has failed inside NCCL, so the values on {self._place} may be wrong"
            self._spoilt[self._place.index] = CollectiveError(cause)
            self._communicator.abort()


def _unless_problem(notes: list[str]) -> list[str]:
    for note in notes:
        if note.startswith(_PROBLEM):
            raise NcclUnavailableError(note.removeprefix(_PROBLEM))
    return notes


def _in_background(step: Callable[..., Any], *args: str) -> Future[Any]:
    """Not an executor's thread, which the process would wait for at its end."""
    done: Future[Any] = Future()

    def run() -> None:
        try:
            done.set_result(step(*args))
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return done
