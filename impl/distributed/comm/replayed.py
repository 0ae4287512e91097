"""A collective through shared memory, as one launch in the table of a replayed step.

The launch follows the protocol of `Direct`, so a peer cannot tell the two apart, and may use
either. It handles only the plain case, in which all ranks soon come with the same header, and all
or none with an array in their heaps. Otherwise it hands back to Python, which has the deadlines,
the other routes and the error messages. A call counts only once it is complete, so Python simply
makes it again. That is safe, because writing the same header and slot, and arriving at the same
barrier twice, change nothing.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from impl.backend import Array
from impl.backend.memory import overlap
from impl.backend.native import machine
from impl.backend.native.code import (
    F32,
    I64,
    Int,
    Pointer,
    Value,
    call,
    loop,
    pointer_at,
    vectors,
    when,
)
from impl.backend.native.runtime import Address, Launch, Work, clock_ns
from impl.distributed.comm import header
from impl.distributed.comm.algorithms import span
from impl.distributed.comm.direct import AHEAD, Direct, Round, average_in_place, bytes_moved
from impl.distributed.comm.exchange import Arrays, Operation
from impl.distributed.comm.reduction import ReduceOp
from impl.distributed.transports.shm.atomics import barrier

if TYPE_CHECKING:
    from impl.distributed.comm.communicator import Collective, Communicator

PATIENCE_NS = 1_000_000  # at each barrier. Python checks nothing in a shorter wait either.

_HEADER_WORDS = header.BYTES // 8  # The first two are the sequence number and the digest.
_IS_ALLOWED, _SEQUENCE, _BARRIERS = range(3)  # `Direct.position`, which a group's launches share
_CALLS, _NANOSECONDS = range(2)  # what one launch has done since Python last looked
_AT_FIRST, _AT_SECOND = range(2)  # the barrier at which a launch hands back


def launch_for(
    group: "Communicator",
    collective: "Collective",
    first: header.Header,
    inputs: Arrays,
    outputs: Arrays,
) -> Launch | None:
    """Return the launch for a collective on contiguous arrays that stay where they are, or None.

    There is one for a mean in the heaps, and for an all-gather, a sum or a mean of floats that
    takes a single round. `first` is the call's header, whose sequence number does not matter.
    """
    assert group.direct
    direct, kind, options = group.direct, collective.kind, collective.options
    floats = "efd" if machine.CONVERTS_HALVES else "fd"
    adds_floats = options in ((ReduceOp.SUM,), (ReduceOp.AVG,)) and all(
        array.dtype.char in floats for array in outputs
    )

    def launch(only: Round, routine: Callable[..., None], *args: Any) -> Launch:
        escort = ReplayedCall(group, collective, first, (inputs, outputs), only)
        return Launch(routine, [escort.meeting, *args], escort=escort, label=kind)

    if kind == "all_reduce" and adds_floats and (array := outputs[0].reshape(-1)).size:
        if offset := direct.offset_for(array, *options):
            start, stop, _ = span(array.size, group.rank, group.size).indices(array.size)
            only = Round(sent_bytes=bytes_moved(array, group.rank, group.size))
            memory = Address(array.dtype, None, direct.address)
            return launch(only, _in_heaps, memory, offset, start, stop)
        rounds = direct.all_reduce_rounds(array)
    elif (
        kind == "reduce_scatter" and adds_floats and _is_same_or_apart(inputs[group.rank], *outputs)
    ):
        rounds = direct.reduce_scatter_rounds(inputs, outputs)
    elif kind == "all_gather":
        rounds = direct.all_gather_rounds(inputs, outputs)
    else:
        return None
    only, *more = rounds
    before, after = ([_move(x, [y]) for x, y in pairs] for pairs in (only.before, only.after))
    moves = before, [_move(*pair) for pair in only.between], after
    return None if more else launch(only, _in_slots, *moves, ReduceOp.AVG in options)


def _is_same_or_apart(a: Array, b: Array) -> bool:
    """Tell whether a loop can read each element of `a` just before it writes that of `b`."""
    return a.ctypes.data == b.ctypes.data or not overlap(a, b)


def _move(target: Array, sources: Arrays) -> list[Any]:
    """Return a launch's argument for filling a vector: its length, its address and the sources'."""
    return [len(target), *(Address(x.dtype, None, x.ctypes.data) for x in (target, *sources))]


class ReplayedCall:
    """The `Escort` of one such launch: it keeps the group's counts and the ledger in step with it.

    Args:
        group: A group that has shared memory.
        collective: The collective that the launch stands for.
        first: Its header.
        arrays: Its inputs and its outputs.
        only: Its one round.

    Attributes:
        meeting: The launch's argument that a `_Meeting` is made from.
    """

    def __init__(
        self,
        group: "Communicator",
        collective: "Collective",
        first: header.Header,
        arrays: tuple[Arrays, Arrays],
        only: Round,
    ) -> None:
        assert group.direct
        direct: Direct = group.direct
        self._group, self._direct, self._collective = group, direct, collective
        self._arrays, self._round = arrays, only
        self._payload = sum(array.nbytes for array in arrays[0] or arrays[1])
        self._header = np.frombuffer(first.encode(), I64).copy()
        self._tally = (ctypes.c_int64 * 2)()
        addresses = [
            *map(ctypes.addressof, (direct.position, self._tally)),
            self._header.ctypes.data,
            *(direct.addresses[name] for name in ("arrivals", "offsets", "headers")),
        ]
        words = [Address(I64, None, address) for address in addresses]
        self.meeting = [words, group.rank, range(group.size), PATIENCE_NS]

    def before(self) -> None:
        """Tell the launch where the group is, and whether Python has to make the call anyway."""
        group, position, endpoint = self._group, self._direct.position, self._group.endpoint
        position[_SEQUENCE], position[_BARRIERS] = group.sequence, self._direct.barriers
        position[_IS_ALLOWED] = (
            group.direct is self._direct  # The group has not been destroyed.
            and not group.context.aborted
            and group not in endpoint.waiter.background
            and threading.get_ident() == endpoint.waiter.rank_thread
            and endpoint.ledger.calls is None  # A timeline needs the times of each call and wait.
        )

    def after(self) -> None:
        """Count the calls that the launch has completed, and all the time that it has taken."""
        (calls, nanoseconds), group = self._tally, self._group
        if not (calls or nanoseconds):
            return
        self._tally[_CALLS] = self._tally[_NANOSECONDS] = 0
        group.sequence += calls
        self._direct.barriers += 2 * calls
        kind, ledger, payload = self._collective.kind, group.endpoint.ledger, calls * self._payload
        started = group.context.now() - nanoseconds / 1e9
        ledger.record(kind, calls, payload, calls * self._round.sent_bytes, started)
        if kind == "all_reduce":
            ledger.algorithms["direct"] += payload

    def take_over(self, stage: int) -> None:
        """Make the call in Python, or only the rest of it if it has come to the second barrier."""
        rest = self._collective._replace(route=self._finish) if stage == _AT_SECOND else None
        self._group.run(rest or self._collective, *self._arrays)

    def _finish(self, operation: Operation, *_: Any) -> None:
        """Be the route of a call that has passed its first barrier, and only lacks the second."""
        operation.algorithm = "direct" if self._collective.kind == "all_reduce" else None
        self._direct.barriers += 1
        self._direct.finish(operation, self._round)


class _Meeting:
    """Writes a launch's code for the two barriers of a call. It hands back if it may not run."""

    def __init__(
        self, work: Work, words: list[Pointer], rank: Value, ranks: range, patience_ns: Value
    ) -> None:
        self._position, self._tally, self._encoded, self._arrivals = words[:4]
        self.offsets, self._headers = words[4:]
        self._work, self._rank, self.ranks, self._patience_ns = work, rank, ranks, patience_ns
        with when(self._position[_IS_ALLOWED] == 0):
            work.hand_back(_AT_FIRST)
        self._started = clock_ns()
        self._sequence, self._barriers = self._position[_SEQUENCE] + 1, self._position[_BARRIERS]

    def begin(self, offset: Int) -> None:
        """Write the first barrier, and the check that all ranks have come for the same."""
        own = self._headers + self._rank * _HEADER_WORDS
        self.offsets[self._rank], own[0] = offset, self._sequence
        for index in loop(1, _HEADER_WORDS):
            own[index] = self._encoded[index]
        self._wait(_AT_FIRST)
        for peer in loop(len(self.ranks)):
            theirs = self._headers + peer * _HEADER_WORDS
            agrees = (theirs[0] == self._sequence) & (theirs[1] == self._encoded[1])
            self._require(agrees & ((self.offsets[peer] != 0) == (offset != 0)), _AT_FIRST)

    def end(self) -> None:
        """Write the second barrier, and count the call."""
        self._wait(_AT_SECOND)
        self._position[_SEQUENCE], self._position[_BARRIERS] = self._sequence, self._barriers + 2
        self._tally[_CALLS] += 1

    def stop_clock(self) -> None:
        """Write code that counts the time since the launch began."""
        self._tally[_NANOSECONDS] += clock_ns() - self._started

    def _wait(self, stage: int) -> None:
        count, ranks = self._barriers + (1 + stage), len(self.ranks)
        self._require(barrier(self._arrivals, self._rank, ranks, count, self._patience_ns), stage)

    def _require(self, condition: Value, stage: int) -> None:
        with when(~condition):
            self.stop_clock()
            self._work.hand_back(stage)


def _in_heaps(
    work: Work, group: list[Any], memory: Pointer, offset: Value, start: Value, stop: Value
) -> None:
    """Write a mean in the heaps. `memory` is the start of the group's shared memory."""
    meeting = _Meeting(work, *group)
    meeting.begin(offset)
    addresses = (memory.address() + meeting.offsets[peer] for peer in meeting.ranks)
    average_in_place([pointer_at(address, memory.dtype) for address in addresses], start, stop)
    meeting.end()
    meeting.stop_clock()


def _in_slots(
    work: Work,
    group: list[Any],
    before: list[Any],
    between: list[Any],
    after: list[Any],
    is_mean: bool,
) -> None:
    """Write a `Round`, whose pairs `_move` has turned into arguments."""
    meeting = _Meeting(work, *group)
    _fill(before, is_mean)
    meeting.begin(0)
    _fill(between, is_mean)
    meeting.end()
    _fill(after, is_mean)
    meeting.stop_clock()


def _fill(moves: list[Any], is_mean: bool) -> None:
    """Write code that copies each single source, and combines several as `reduce_into` does."""
    for length, target, *sources in moves:
        if len(sources) == 1:
            call("memmove", "ptr", target, sources[0], length * target.dtype.itemsize)
            continue
        wide = np.promote_types(target.dtype, F32)  # Each sum of halves is rounded from a float32.
        lanes = machine.lanes_of(wide)
        for index, count in vectors(length, lanes):
            for source in sources:
                source.prefetch(index + AHEAD)
            total, *terms = (source.load(index, lanes, count).to(wide) for source in sources)
            for term in terms:
                total = (total + term).to(target.dtype).to(wide)
            target.store(index, total / len(sources) if is_mean else total, count)
