"""Chunks as actor-to-actor calls on Dask's own connections. It works wherever Dask does."""

from concurrent.futures import Future

import numpy as np

from impl.backend import Array
from impl.distributed.errors import CollectiveError
from impl.distributed.launcher.job import Job


class DaskTransport:
    """Calls in flight together may overtake each other, so each peer has one at a time."""

    name = "dask"
    chunk_bytes = 4 << 20

    def __init__(self, job: Job) -> None:
        self.sent_bytes = 0
        self._job = job
        self._in_flight: dict[int, Future[None]] = {}

    def can_send(self, peer: int) -> bool:
        call = self._in_flight.get(peer)
        if call is None:
            return True
        if call.done() and (error := call.exception()):
            raise CollectiveError(f"rank {self._job.rank} cannot reach rank {peer}: {error}")
        return call.done()

    def send(self, peer: int, header: bytes, chunk: Array) -> None:
        self._in_flight[peer] = self._job.post(peer, header, chunk.tobytes())
        self.sent_bytes += chunk.nbytes

    def can_receive(self, peer: int) -> bool:
        return bool(self._job.inboxes[peer])

    def receive(self, peer: int, out: Array) -> bytes:
        header, content = self._job.inboxes[peer].popleft()
        if len(content) == len(out):
            out[:] = np.frombuffer(content, np.uint8)
        return bytes(header)

    def undelivered(self) -> list[int]:
        # A peer that has returned had all that it needed, even if its receipt is still on the way.
        waiting = self._in_flight.keys() - self._job.returned
        return [peer for peer in waiting if not self.can_send(peer)]

    def pause(self, waited: float) -> None:
        self._job.wait_for_news(0.05)
