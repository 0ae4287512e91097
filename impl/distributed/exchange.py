"""One collective in progress: chunks, header checks and deadlines, the same for every transport."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from impl.backend import Array
from impl.distributed.errors import AbortedError, CollectiveError
from impl.distributed.header import Header
from impl.distributed.launcher.job import Job
from impl.distributed.transports import Transport


class Exchange:
    """Arrays passed to it are 1-d and contiguous."""

    def __init__(self, job: Job, transport: Transport, header: Header) -> None:
        self.rank, self.world_size = job.rank, job.world_size
        self.encoded_header = header.encode()
        self._job, self._transport, self._header = job, transport, header

    @property
    def peers(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank != self.rank]

    def send(self, peer: int, array: Array) -> None:
        for chunk in self._chunks(array):
            self._send_chunk(peer, chunk)

    def receive(self, peer: int, out: Array) -> Array:
        for chunk in self._chunks(out):
            self._receive_chunk(peer, chunk)
        return out

    def trade(self, peer: int, array: Array, out: Array) -> Array:
        """Send and receive arrays of one size, by turns, so that neither side fills up."""
        for ours, theirs in zip(self._chunks(array), self._chunks(out), strict=True):
            self._send_chunk(peer, ours)
            self._receive_chunk(peer, theirs)
        return out

    def check(self, peer: int, encoded: bytes) -> None:
        """Raise unless a peer's header describes the same call as ours."""
        if encoded == self.encoded_header:
            return
        ours, theirs = self._header, Header.decode(encoded)
        if not ours.agrees_with(theirs):
            (a, first), (b, second) = sorted([(self.rank, ours), (peer, theirs)])
            raise CollectiveError(
                f"{ours.call}: ranks disagree. Rank {a} {first.describe(second)}; "
                f"rank {b} {second.describe(first)}. "
                "Every rank must make the same calls in the same order."
            )

    def wait(self, missing: Callable[[], Sequence[int]]) -> None:
        """Poll `missing` until it names no rank, the job is aborted or the deadline passes."""
        job, started = self._job, time.monotonic()
        while True:
            returned = job.returned  # read first: a rank finishes sending before it returns
            ranks = missing()
            if not ranks:
                return
            waited = time.monotonic() - started
            if job.aborted:
                raise AbortedError(f"{self._place()}: stopped waiting for {_named(ranks)}.", ranks)
            if gone := sorted(returned.intersection(ranks)):
                raise CollectiveError(
                    f"{self._place()}: {_named(gone)} returned without joining it. "
                    "Every rank must make the same calls in the same order.",
                    gone,
                )
            if waited > job.timeout:
                raise CollectiveError(
                    f"{self._place()}: rank {self.rank} waited {job.timeout:g} s for "
                    f"{_named(ranks)}. If that is slow rather than stuck, raise the timeout.",
                    ranks,
                )
            self._transport.pause(waited)

    def _send_chunk(self, peer: int, chunk: Array) -> None:
        self.wait(lambda: () if self._transport.can_send(peer) else (peer,))
        self._transport.send(peer, self.encoded_header, chunk)

    def _receive_chunk(self, peer: int, chunk: Array) -> None:
        self.wait(lambda: () if self._transport.can_receive(peer) else (peer,))
        self.check(peer, self._transport.receive(peer, chunk))

    def _chunks(self, array: Array) -> Iterator[Array]:
        """At least one, so that an empty array still carries its header."""
        content, size = array.view(np.uint8), self._transport.chunk_bytes
        return (content[start : start + size] for start in range(0, len(content) or 1, size))

    def _place(self) -> str:
        return f"{self._header.call} at {self._header.site}"


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
