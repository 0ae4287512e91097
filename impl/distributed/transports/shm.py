"""Ranks on one host, over a file that all of them map. Each counter has exactly one writer."""

import mmap
import os
import time
from pathlib import Path

import numpy as np

from impl.backend import Array
from impl.distributed import header
from impl.distributed.exchange import Exchange
from impl.distributed.reduction import ReduceOp, reduce_into
from impl.distributed.transports.atomics import load, store

SLOT_BYTES = 1 << 20  # a larger tensor is reduced piece by piece
_LINE = 16  # int64s per counter, so that no two share a cache line
_YIELD_FOR_S = 0.005  # a longer wait sleeps


def _layout(ranks: int) -> np.dtype[np.void]:
    mailbox_bytes = max(4096, (1 << 20) // ranks**2 // 128 * 128)
    text = f"S{header.MAX_BYTES}"
    return np.dtype(
        [
            # All-reduce, per rank
            ("arrivals", np.int64, (ranks, _LINE)),
            ("headers", text, (ranks,)),
            ("slots", np.uint8, (ranks, SLOT_BYTES)),
            ("result", np.uint8, (SLOT_BYTES,)),
            # Mailboxes of one chunk, per sender and receiver
            ("posted", np.int64, (ranks, ranks, _LINE)),
            ("taken", np.int64, (ranks, ranks, _LINE)),
            ("sizes", np.int64, (ranks, ranks, _LINE)),
            ("labels", text, (ranks, ranks)),
            ("chunks", np.uint8, (ranks, ranks, mailbox_bytes)),
        ]
    )


def create_segment(path: Path, world_size: int) -> None:
    """Write every byte now. In a sparse file, a full /dev/shm would show up later as SIGBUS."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(bytes(_layout(world_size).itemsize))
    except OSError:
        path.unlink()
        raise


class ShmTransport:
    name = "shm"

    def __init__(self, path: Path, rank: int, world_size: int) -> None:
        layout = _layout(world_size)
        with path.open("r+b") as file:
            segment = np.ndarray((), layout, mmap.mmap(file.fileno(), layout.itemsize))
        self._arrivals = segment["arrivals"].reshape(-1)
        self._headers, self._slots = segment["headers"], segment["slots"]
        self._result = segment["result"]
        self._posted, self._taken = segment["posted"], segment["taken"]
        self._sizes, self._labels = segment["sizes"], segment["labels"]
        self._chunks = segment["chunks"]
        self._rank = rank
        self._peers = [peer for peer in range(world_size) if peer != rank]
        self._barriers = 0
        self.chunk_bytes = self._chunks.shape[-1]
        self.sent_bytes = 0

    def all_reduce(self, exchange: Exchange, array: Array, op: ReduceOp) -> None:
        """Each rank reduces one slice of every slot, then all copy the whole result.

        The two barriers also make reuse safe: slots and headers are read only between them, and
        the result is rewritten only after the next first barrier.
        """
        slots, result = self._slots.view(array.dtype), self._result.view(array.dtype)
        rank, ranks = self._rank, len(slots)
        self._headers[rank] = exchange.encoded_header
        for offset in range(0, len(array) or 1, len(result)):
            piece = array[offset : offset + len(result)]
            size = len(piece)
            start, stop = size * rank // ranks, size * (rank + 1) // ranks
            slots[rank, :start], slots[rank, stop:size] = piece[:start], piece[stop:]
            self._barrier(exchange)

            for peer in self._peers:
                exchange.check(peer, self._headers[peer])
            parts = list(slots[:, start:stop])
            parts[rank] = piece[start:stop]
            reduce_into(result[start:stop], parts, op)
            self._barrier(exchange)

            piece[:] = result[:size]
            # What this rank read of its peers' writing: their parts of its slice, and their slices.
            self.sent_bytes += (
                (ranks - 1) * (stop - start) + size - (stop - start)
            ) * piece.itemsize

    def can_send(self, peer: int) -> bool:
        return load(self._taken[self._rank, peer], 0) == self._posted[self._rank, peer, 0]

    def send(self, peer: int, header: bytes, chunk: Array) -> None:
        box = self._rank, peer
        self._labels[box], self._sizes[box][0] = header, len(chunk)
        self._chunks[box][: len(chunk)] = chunk
        store(self._posted[box], 0, self._posted[box][0] + 1)
        self.sent_bytes += len(chunk)

    def can_receive(self, peer: int) -> bool:
        return load(self._posted[peer, self._rank], 0) > self._taken[peer, self._rank, 0]

    def receive(self, peer: int, out: Array) -> bytes:
        box = peer, self._rank
        label = bytes(self._labels[box])
        if self._sizes[box][0] == len(out):
            out[:] = self._chunks[box][: len(out)]
        store(self._taken[box], 0, self._taken[box][0] + 1)
        return label

    def undelivered(self) -> tuple[int, ...]:
        return ()  # the mapping outlives this rank

    def pause(self, waited: float) -> None:
        if waited < _YIELD_FOR_S:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, 0.005))

    def _barrier(self, exchange: Exchange) -> None:
        arrivals, count = self._arrivals, self._barriers + 1
        self._barriers = count
        store(arrivals, self._rank * _LINE, count)
        exchange.wait(lambda: [p for p in self._peers if load(arrivals, p * _LINE) < count])
