"""What a rank tells the driver, as plain records, and the error that failures add up to."""

import enum
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from impl.distributed.errors import AbortedError, CollectiveError, RankError


@dataclass(frozen=True)
class Report:
    value: Any


@dataclass(frozen=True)
class Returned:
    value: Any


class Blame(enum.IntEnum):
    """One failure brings on others. The lowest is the likeliest cause."""

    LOST = 0
    RAISED = 1
    COLLECTIVE = 2
    STUCK = 3
    ABORTED = 4


@dataclass(frozen=True)
class Failure:
    rank: int
    blame: Blame
    summary: str  # completes "Rank 2 ..."
    traceback: str = ""
    awaited: tuple[int, ...] = ()  # the peers that it was waiting for

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Failure":
        explained = traceback.TracebackException.from_exception(error)  # copes with a bad __str__
        summary = f"raised {type(error).__name__}: {explained}".removesuffix(": ")
        trace = "".join(explained.format()).rstrip()
        if not isinstance(error, CollectiveError):
            return cls(rank, Blame.RAISED, summary, trace)
        blame = Blame.ABORTED if isinstance(error, AbortedError) else Blame.COLLECTIVE
        return cls(rank, blame, summary, trace, error._awaited)


def rank_error(failures: Sequence[Failure]) -> RankError:
    """The likeliest cause first, with its traceback, then what else happened."""
    cause, *others = sorted(failures, key=lambda failure: failure.blame)
    culprit, parts = cause.rank, [f"Rank {cause.rank} {cause.summary}", cause.traceback]
    if cause.awaited:  # follow the waiting to a rank that was not waiting itself
        waiting = {failure.rank: failure.awaited for failure in (cause, *others) if failure.awaited}
        absent = (rank for awaited in waiting.values() for rank in awaited if rank not in waiting)
        culprit = next(absent, cause.awaited[0])
        parts[0] = f"Rank {culprit} kept the others waiting. {parts[0]}"

    raised = {cause.summary}
    for failure in others:
        if failure.blame in (Blame.LOST, Blame.STUCK):
            parts.append(f"Rank {failure.rank} {failure.summary}")
        elif failure.blame is Blame.RAISED and failure.summary not in raised:
            raised.add(failure.summary)
            parts += [f"Rank {failure.rank} {failure.summary}", failure.traceback]
    return RankError("\n\n".join(filter(None, parts)), culprit)
