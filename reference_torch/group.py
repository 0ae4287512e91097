"""A gloo process group between processes of one host."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


@contextmanager
def gloo_group(rank: int, world_size: int, store_file: Path, timeout: float) -> Iterator[None]:
    """Drop every DDP wrapper before the block ends. One rank has no group, and needs no DDP."""
    if world_size == 1:
        yield
        return
    # A file store and the loopback interface, because the defaults listen on the network.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(store_file), world_size)
    store.set_timeout(timedelta(seconds=timeout))
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout)
    )
    # Whoever drops the last reference waits for gloo's threads, which may need the GIL. This one
    # releases the GIL meanwhile. A DDP wrapper's does not, and the process would deadlock.
    last_reference = dist.group.WORLD
    try:
        yield
        dist.barrier()  # no rank closes its sockets while another still reads from them
    finally:
        dist.destroy_process_group()
        gc.collect()
        del last_reference
