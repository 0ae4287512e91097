"""What carries bytes between ranks."""

from collections.abc import Collection, Sequence
from typing import Protocol


class Transport(Protocol):
    """An ordered stream of bytes each way between every two ranks. Only `sleep` ever blocks.

    A lost connection raises OSError.
    """

    name: str
    spin_s: float  # how long a waiting rank does better to poll than to sleep

    def write(self, peer: int, parts: Sequence[memoryview]) -> int:
        """Take as many of the first bytes as there is room for, and say how many."""

    def read(self, peer: int, into: memoryview) -> int:
        """Fill the start of `into` with what has arrived, and say how much that was."""

    def sleep(self, waited: float, senders: Collection[int], receivers: Collection[int]) -> None:
        """For a few milliseconds at most, or until one of those peers is ready."""

    def close(self) -> None: ...
