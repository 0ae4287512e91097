"""Collectives on tensors, over the calling rank's default group."""

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from impl.autograd.tensor import Tensor
from impl.backend import Array, dispatch
from impl.distributed.errors import DistributedError
from impl.distributed.group import ProcessGroup
from impl.distributed.launcher.job import Job
from impl.distributed.reduction import ReduceOp
from impl.distributed.rendezvous import form_group
from impl.distributed.traffic import Traffic


class _Default(threading.local):
    """Per thread, since a rank may be one."""

    group: ProcessGroup | None = None


_default = _Default()


@contextmanager
def default_group(job: Job, transport: str) -> Iterator[None]:
    """Join the job's other ranks for the length of the block."""
    group = _default.group = form_group(job, transport)
    try:
        yield
        group.flush()
    finally:
        _default.group = None


def is_initialized() -> bool:
    return _default.group is not None


def get_rank() -> int:
    return _group().rank


def get_world_size() -> int:
    return _group().world_size


def get_backend() -> str:
    """The transport in use: "shm", "dask", or "none" in a group of one."""
    transport = _group().transport
    return transport.name if transport else "none"


def ledger() -> dict[str, Traffic]:
    """This rank's traffic so far, by kind of collective."""
    return dict(_group().ledger)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    """Combine `tensor` over the ranks, in place. All end with the same bits."""
    array = _writable("all_reduce", tensor)
    if not isinstance(op, ReduceOp):
        raise TypeError(f"all_reduce: op must be a ReduceOp, such as ReduceOp.SUM, not {op!r}")
    if op is ReduceOp.AVG and not tensor.dtype.is_floating_point:
        raise TypeError(f"all_reduce: AVG needs floating point, got {tensor.dtype}")
    dispatch(_group().all_reduce, array, op)
    tensor._version.count += 1


def broadcast(tensor: Tensor, src: int) -> None:
    """Overwrite `tensor` on every rank with rank `src`'s."""
    group, array = _group(), _writable("broadcast", tensor)
    if not 0 <= operator.index(src) < group.world_size:
        raise ValueError(f"broadcast: src must be 0 to {group.world_size - 1}, got {src}")
    dispatch(group.broadcast, array, int(src))
    tensor._version.count += group.rank != src


def barrier() -> None:
    """Return once every rank has called it."""
    dispatch(_group().barrier)


def _group() -> ProcessGroup:
    if _default.group is None:
        raise DistributedError("there is no process group. Call this inside dist.spawn's function.")
    return _default.group


def _writable(collective: str, tensor: Tensor) -> Array:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{collective} takes an impl.Tensor, not {type(tensor).__name__}")
    if not tensor._array.flags.writeable:
        raise ValueError(f"{collective} works in place, but the tensor is read-only. Clone it.")
    return tensor._array
