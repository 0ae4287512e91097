"""A rank's process group: collectives on raw arrays, numbered and entered in the ledger."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from impl.backend import Array
from impl.distributed import algorithms
from impl.distributed.errors import CollectiveError
from impl.distributed.exchange import Exchange
from impl.distributed.header import Header, call_site
from impl.distributed.launcher.job import Job
from impl.distributed.reduction import ReduceOp
from impl.distributed.traffic import Traffic
from impl.distributed.transports import Transport

_NOTHING = np.empty(0, np.uint8)


class ProcessGroup:
    """A group of one has no transport, and its collectives do nothing."""

    def __init__(self, job: Job, transport: Transport | None) -> None:
        self.rank, self.world_size = job.rank, job.world_size
        self.transport = transport
        self.ledger = dict.fromkeys(("all_reduce", "broadcast", "barrier"), Traffic())
        self._job = job
        self._sequence = 0
        self._failed_call: str | None = None
        self._all_reduce = getattr(transport, "all_reduce", algorithms.all_reduce)

    def all_reduce(self, array: Array, op: ReduceOp) -> None:
        arguments = _form(array.dtype, array.shape, "" if op is ReduceOp.SUM else f" op={op.value}")
        self._run("all_reduce", arguments, array, functools.partial(self._all_reduce, op=op))

    def broadcast(self, array: Array, root: int) -> None:
        def carry(exchange: Exchange, flat: Array) -> None:
            self._meet(exchange, flat)  # or ranks that disagree on the root would never hear of it
            if self.rank == root:
                for peer in exchange.peers:
                    exchange.send(peer, flat)
            else:
                exchange.receive(root, flat)

        self._run("broadcast", _form(array.dtype, array.shape, f" src={root}"), array, carry)

    def barrier(self) -> None:
        self._run("barrier", "nothing", _NOTHING, self._meet)

    def flush(self) -> None:
        """Wait until peers have been handed all that this rank sent."""
        if self.transport and not self._failed_call:
            header = Header(self._sequence, "the end of collective", "", "return")
            Exchange(self._job, self.transport, header).wait(self.transport.undelivered)

    def _meet(self, exchange: Exchange, _: Array) -> None:
        """An empty all-reduce: every rank has arrived, with the same header."""
        self._all_reduce(exchange, _NOTHING, ReduceOp.SUM)

    def _run(
        self, kind: str, arguments: str, array: Array, body: Callable[[Exchange, Array], None]
    ) -> None:
        transport = self.transport
        if transport is None:
            return
        if self._failed_call:
            raise CollectiveError(
                f"{kind}: the group is unusable since {self._failed_call} failed."
            )
        started, sent = time.perf_counter(), transport.sent_bytes
        self._sequence += 1
        header = Header(self._sequence, kind, arguments, call_site())
        flat = array.ravel()
        try:
            body(Exchange(self._job, transport, header), flat)
        except BaseException:
            self._failed_call = header.call
            raise
        if not array.flags.c_contiguous:  # then `ravel` made a copy
            array[...] = flat.reshape(array.shape)
        self.ledger[kind] += Traffic(
            1, array.nbytes, transport.sent_bytes - sent, time.perf_counter() - started
        )


@functools.lru_cache(maxsize=1024)  # printing a dtype takes longer than a small all-reduce
def _form(dtype: np.dtype[Any], shape: tuple[int, ...], option: str) -> str:
    return f"{dtype} {shape}{option}"
