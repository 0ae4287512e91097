"""`spawn`: run one function on every rank of a new local cluster."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from impl.distributed.collectives import default_group
from impl.distributed.launcher.job import DEFAULT_TIMEOUT_S, Job
from impl.distributed.rendezvous import TRANSPORTS

R = TypeVar("R")


def spawn(
    fn: Callable[..., R],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    client: None = None,
    transport: str = "auto",
    timeout: float = DEFAULT_TIMEOUT_S,
) -> list[R]:
    """Call `fn(rank, *args)` in `nprocs` worker processes, and return the results in rank order.

    The default group is ready when `fn` starts. No collective waits longer than `timeout` seconds
    for a peer. If a rank raises or dies, the others are stopped and `RankError` is raised here.
    """
    from impl.distributed.launcher.pool import Pool  # loads Dask

    if not callable(fn):
        raise TypeError(f"spawn takes a function of the rank, not {type(fn).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. Write args=(value,).")
    if type(nprocs) is not int or nprocs < 1:
        raise ValueError(f"nprocs must be a whole number, 1 or more, got {nprocs!r}")
    if client is not None:
        raise NotImplementedError("spawn starts a cluster of its own. Leave client out.")
    if transport not in TRANSPORTS:
        raise ValueError(f"transport must be one of {', '.join(TRANSPORTS)}, got {transport!r}")
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be a number of seconds above 0, got {timeout!r}")
    with Pool(nprocs) as pool:
        return pool.run(in_group, (fn, args, transport), nprocs, timeout=timeout)


def in_group(job: Job, fn: Callable[..., R], args: Sequence[Any], transport: str) -> R:
    with default_group(job, transport):
        return fn(job.rank, *args)
