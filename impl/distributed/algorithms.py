"""All-reduce over send and receive, for a transport that has none of its own."""

import itertools

import numpy as np

from impl.backend import Array
from impl.distributed.exchange import Exchange
from impl.distributed.reduction import ReduceOp, reduce_into


def all_reduce(exchange: Exchange, array: Array, op: ReduceOp) -> None:
    (swap if exchange.world_size == 2 else hub)(exchange, array, op)


def swap(exchange: Exchange, array: Array, op: ReduceOp) -> None:
    """Two ranks send to each other at once, which takes one hop where `hub` takes two."""
    (peer,) = exchange.peers
    theirs = exchange.trade(peer, array, np.empty_like(array))
    reduce_into(array, (array, theirs) if exchange.rank == 0 else (theirs, array), op)


def hub(exchange: Exchange, array: Array, op: ReduceOp) -> None:
    """Everything goes to rank 0 and back: 2(W - 1) messages, the fewest possible."""
    if exchange.rank == 0:
        incoming = np.empty_like(array)
        received = (exchange.receive(peer, incoming) for peer in exchange.peers)
        reduce_into(array, itertools.chain([array], received), op)
        for peer in exchange.peers:
            exchange.send(peer, array)
    else:
        exchange.send(0, array)
        exchange.receive(0, array)
