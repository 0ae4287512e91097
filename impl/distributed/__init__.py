"""Collectives between Dask actors, as in `torch.distributed`."""

from impl.distributed.collectives import (
    all_reduce,
    barrier,
    broadcast,
    get_backend,
    get_rank,
    get_world_size,
    is_initialized,
    ledger,
)
from impl.distributed.errors import CollectiveError, DistributedError, RankError
from impl.distributed.reduction import ReduceOp
from impl.distributed.spawning import spawn
from impl.distributed.traffic import Traffic

__all__ = [
    "CollectiveError",
    "DistributedError",
    "RankError",
    "ReduceOp",
    "Traffic",
    "all_reduce",
    "barrier",
    "broadcast",
    "get_backend",
    "get_rank",
    "get_world_size",
    "is_initialized",
    "ledger",
    "spawn",
]
