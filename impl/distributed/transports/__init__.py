"""What carries bytes between ranks."""

from collections.abc import Sequence
from typing import Protocol

from impl.backend import Array


class Transport(Protocol):
    """Ordered chunks of bytes between each pair of ranks. Only `pause` ever blocks.

    A transport may also have its own `all_reduce(exchange, array, op)`, which is then used.
    """

    name: str
    chunk_bytes: int  # the most that one `send` takes
    sent_bytes: int  # payload so far, without headers

    def can_send(self, peer: int) -> bool: ...

    def send(self, peer: int, header: bytes, chunk: Array) -> None:
        """Take a copy of `chunk` for `peer`. Call it once `can_send` holds."""

    def can_receive(self, peer: int) -> bool: ...

    def receive(self, peer: int, out: Array) -> bytes:
        """Return the next chunk's header, and fill `out` if the chunk has exactly its size."""

    def undelivered(self) -> Sequence[int]:
        """The peers that would lose a chunk if this rank returned now."""

    def pause(self, waited: float) -> None:
        """Give up the core for a moment, after `waited` seconds of polling."""
