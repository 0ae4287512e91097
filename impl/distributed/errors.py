"""What can go wrong between ranks."""

from collections.abc import Sequence


class DistributedError(RuntimeError):
    """The base of the errors below, and the error of a cluster that does not start."""


class CollectiveError(DistributedError):
    """Raised in a rank: its peers disagree on a collective, or do not join it."""

    def __init__(self, message: str, awaited: Sequence[int] = ()) -> None:
        super().__init__(message)
        self._awaited = tuple(awaited)


class AbortedError(CollectiveError):
    """Raised in a rank that was waiting when another one failed."""


class RankError(DistributedError):
    """Raised in the driver: `rank` failed, died or kept its peers waiting."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank

    def __str__(self) -> str:
        return str(self.args[0])
