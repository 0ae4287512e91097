"""The all-reduce that shared memory allows: ranks read each other's values where they lie."""

import numpy as np

from impl.backend import Array
from impl.distributed import header
from impl.distributed.exchange import Exchange
from impl.distributed.reduction import ReduceOp, reduce_into
from impl.distributed.transports.atomics import LINE, load, store

SLOT_BYTES = 1 << 20  # a larger tensor is reduced piece by piece


def layout(ranks: int) -> np.dtype[np.void]:
    return np.dtype(
        [
            ("slots", np.uint8, (ranks, SLOT_BYTES)),
            ("result", np.uint8, (SLOT_BYTES,)),
            ("arrivals", np.int64, (ranks * LINE,)),
            ("headers", np.uint8, (ranks, header.BYTES)),
        ]
    )


class Direct:
    """One group's slots."""

    def __init__(self, segment: Array) -> None:
        self._slots, self._result = segment["slots"], segment["result"]
        self._arrivals = segment["arrivals"]
        self._headers = [each.data for each in segment["headers"]]
        self._barriers = 0

    def all_reduce(self, exchange: Exchange, array: Array, op: ReduceOp) -> None:
        """Each rank reduces one slice of every slot, then all copy the whole result.

        The two barriers also make reuse safe: slots and headers are read only between them, and
        the result is rewritten only after the next first barrier.
        """
        slots, result = self._slots.view(array.dtype), self._result.view(array.dtype)
        rank, ranks, peers = exchange.rank, exchange.world_size, exchange.peers
        self._headers[rank][:] = exchange._encoded
        for offset in range(0, len(array) or 1, len(result)):
            piece = array[offset : offset + len(result)]
            size = len(piece)
            start, stop = size * rank // ranks, size * (rank + 1) // ranks
            slots[rank, :start], slots[rank, stop:size] = piece[:start], piece[stop:]
            self._barrier(exchange, peers)

            for peer in peers:
                exchange._check(exchange._ranks[peer], bytes(self._headers[peer]))
            parts = [slots[each, start:stop] for each in range(ranks)]
            parts[rank] = piece[start:stop]
            reduce_into(result[start:stop], parts, op)
            self._barrier(exchange, peers)

            piece[:] = result[:size]
            # What this rank read of its peers' writing: their parts of its slice, and their slices.
            own = stop - start
            exchange._sent_bytes += ((ranks - 1) * own + size - own) * piece.itemsize

    def _barrier(self, exchange: Exchange, peers: list[int]) -> None:
        arrivals, count, ranks = self._arrivals, self._barriers + 1, exchange._ranks
        self._barriers = count
        store(arrivals, exchange.rank * LINE, count)
        exchange._wait(lambda: [ranks[p] for p in peers if load(arrivals, p * LINE) < count])
