"""Waiting for ranks without ever hanging: all at once, each with a deadline."""

import math
import queue
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from impl.distributed.errors import RankError, named
from impl.distributed.launcher.messages import (
    Alarm,
    Blame,
    Done,
    Failure,
    Message,
    Output,
    Report,
    Returned,
    Stall,
)
from impl.distributed.launcher.stalls import Stalls

OnReport = Callable[[int, Any], None]

_GRACE_S = 2  # how long ranks get to stop after one has failed, or to part after all are done


class Watch:
    """Hears one job's ranks out, stops all when one fails, and finds the cause."""

    def __init__(
        self,
        world_size: int,
        abort: Callable[[int, str], object],
        patience: float,
        on_report: OnReport = lambda rank, value: None,
    ) -> None:
        """`abort(rank, cause)` stops a rank. One that is silent for `patience` s is given up."""
        self.messages: queue.SimpleQueue[tuple[int, Message | None]] = queue.SimpleQueue()
        self._abort, self._patience, self._on_report = abort, patience, on_report
        self._last_heard = dict.fromkeys(range(world_size), time.monotonic())  # of those running
        self._working = set(range(world_size))
        self._results: dict[int, Any] = {}
        self._failures: list[Failure] = []
        self._verdict: Failure | None = None
        self._stalls = Stalls()
        self._aborted = False
        self._give_up_at = self._part_at = math.inf

    @property
    def all_ended(self) -> bool:
        """Whether every rank is known to be free for another job."""
        is_unsure = any(each.blame in (Blame.LOST, Blame.STUCK) for each in self._failures)
        return not (self._last_heard or is_unsure)

    def results(self) -> list[Any]:
        """Listen until each rank has returned, failed or been given up. None is a sign of life."""
        while self._last_heard:
            try:
                rank, message = self.messages.get(timeout=0.1)
            except queue.Empty:
                pass
            else:
                if rank in self._last_heard:
                    self._hear(rank, message)
            self._check_deadlines()
        if self._failures:
            raise self._error()
        return [self._results[rank] for rank in sorted(self._results)]

    def _hear(self, rank: int, message: Message | None) -> None:
        self._last_heard[rank] = now = time.monotonic()
        match message:
            case Report(value):
                self._on_report(rank, value)
            case Output(stream, text):
                print(text, end="", file=getattr(sys, stream), flush=True)
            case Stall():
                self._stalls.note(rank, message)
                if calls := self._stalls.deadlock():
                    self._judge(min(calls), _describe_deadlock(calls))
            case Alarm(cause, ()):
                self._judge(rank, cause)
            case Alarm(cause, awaited):
                late = self._stalls.culprits(awaited) or awaited
                self._judge(late[0], f"{named(late).capitalize()} kept the others waiting. {cause}")
            case Done():
                self._working.discard(rank)
                if not self._working:
                    self._part_at = now + _GRACE_S
            case Returned(value):
                self._results[rank] = value
                del self._last_heard[rank]
            case Failure():
                self._fail(message)

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        if now > self._part_at:  # a link broke after the last byte that mattered
            self._stop("The ranks could not take leave of each other.")
        for rank, last in list(self._last_heard.items()):
            if now > self._give_up_at:
                self._fail(Failure(rank, Blame.STUCK, f"Rank {rank} did not stop when asked."))
            elif now > last + self._patience and self.messages.empty():
                silence = f"Rank {rank} is frozen or cut off: silent for {self._patience:g} s."
                self._fail(Failure(rank, Blame.LOST, silence))

    def _judge(self, rank: int, summary: str) -> None:
        """It counts only if some rank goes on to fail, since all of them may handle it."""
        if not self._aborted:
            self._verdict = Failure(rank, Blame.VERDICT, summary)
            self._stop(summary)

    def _fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        del self._last_heard[failure.rank]
        self._give_up_at = min(self._give_up_at, time.monotonic() + _GRACE_S)
        self._stop(failure.summary)

    def _stop(self, cause: str) -> None:
        if not self._aborted:
            self._aborted = True
            for rank in self._last_heard:
                self._abort(rank, cause)

    def _error(self) -> RankError:
        """The likeliest cause first, with a traceback, then what else happened."""
        failures = [*self._failures, self._verdict] if self._verdict else self._failures
        cause, *others = sorted(failures, key=lambda failure: failure.blame)
        parts = [cause.summary, others[0].traceback if cause is self._verdict else cause.traceback]
        told = {cause.traceback}
        for failure in others:
            if failure.blame in (Blame.LOST, Blame.STUCK):
                parts.append(failure.summary)
            elif failure.blame is Blame.RAISED and failure.traceback not in told:
                told.add(failure.traceback)
                parts += [failure.summary, failure.traceback]
        return RankError("\n\n".join(filter(None, parts)), cause.rank)


def _describe_deadlock(calls: dict[int, str]) -> str:
    ranks = defaultdict(list)
    for rank, call in calls.items():
        ranks[call].append(rank)
    accounts = "; ".join(f"{named(each)} called {call}" for call, each in ranks.items())
    return (
        f"Deadlock: ranks disagree, and wait for each other. {accounts[0].upper()}{accounts[1:]}."
    )
