"""Forming a group. Dask connects the ranks first, and over it they agree on anything faster."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from impl.distributed.errors import CollectiveError
from impl.distributed.group import ProcessGroup
from impl.distributed.launcher.job import Job
from impl.distributed.reduction import ReduceOp
from impl.distributed.transports import Transport
from impl.distributed.transports.dask import DaskTransport

TRANSPORTS = ("auto", "shm", "dask")


def form_group(job: Job, transport: str) -> ProcessGroup:
    if job.world_size == 1:
        return ProcessGroup(job, None)
    dask = DaskTransport(job)
    if transport == "dask":
        return ProcessGroup(job, dask)
    bootstrap = ProcessGroup(job, dask)
    shm = _share_memory(job, bootstrap, required=transport == "shm")
    bootstrap.flush()
    return ProcessGroup(job, shm or dask)


def _share_memory(job: Job, bootstrap: ProcessGroup, required: bool) -> Transport | None:
    """Rank 0 makes a file, all map it, and it is unlinked. None unless every rank could."""
    from impl.distributed.transports import shm  # loads Numba

    @contextmanager
    def attempt() -> Iterator[None]:
        """Only the rank that has the problem raises, so that its cause is the one reported."""
        try:
            yield
        except OSError as error:
            if required:
                raise CollectiveError(
                    f"transport shm: {error}. "
                    f"Make room in {job.scratch_file.parent}, or use the transport dask."
                ) from None

    transport = None
    if job.rank == 0:
        with attempt():
            shm.create_segment(job.scratch_file, job.world_size)
    bootstrap.barrier()
    with attempt():
        transport = shm.ShmTransport(job.scratch_file, job.rank, job.world_size)
    mapped = np.array([transport is not None])
    bootstrap.all_reduce(mapped, ReduceOp.MIN)
    if job.rank == 0:
        job.scratch_file.unlink(missing_ok=True)
    return transport if mapped.item() else None
