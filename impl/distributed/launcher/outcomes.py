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

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "Failure":
        blame = Blame.RAISED
        if isinstance(error, CollectiveError):
            blame = Blame.ABORTED if isinstance(error, AbortedError) else Blame.COLLECTIVE
        explained = traceback.TracebackException.from_exception(error)
        # That copes with an exception whose own __str__ fails.
        summary = f"raised {type(error).__name__}: {explained}".removesuffix(": ")
        return cls(rank, blame, summary, "".join(explained.format()))


def rank_error(failures: Sequence[Failure]) -> RankError:
    """The likeliest cause first, with its traceback, then what else happened."""
    cause, *others = sorted(failures, key=lambda failure: failure.blame)
    parts, seen = [], set()
    for failure in (cause, *others):
        if failure.blame is not Blame.ABORTED and failure.summary not in seen:
            parts.append(f"Rank {failure.rank} {failure.summary}")
            if failure.traceback and (failure is cause or failure.blame is Blame.RAISED):
                parts.append(failure.traceback.rstrip())
            if failure.traceback:
                seen.add(failure.summary)
    return RankError("\n\n".join(parts), cause.rank)
