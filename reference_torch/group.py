"""A gloo process group between the ranks of a job."""

import gc
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch.distributed as dist

_INTERFACE = "GLOO_SOCKET_IFNAME"


@contextmanager
def gloo_group(
    rank: int, world_size: int, store: dist.Store, host: str, timeout: float
) -> Iterator[None]:
    """Drop every DDP wrapper before the block ends. One rank has no group, and needs no DDP.

    Gloo listens on the interface that has the address `host`.
    """
    if world_size == 1:
        yield
        return
    with _listening_on(host):
        dist.init_process_group(
            "gloo",
            store=store,
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout),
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


@contextmanager
def _listening_on(host: str) -> Iterator[None]:
    before = os.environ.get(_INTERFACE)
    address = "127.0.0.1" if host.startswith("127.") else socket.getaddrinfo(host, 0)[0][4][0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ[_INTERFACE] = name
    try:
        yield
    finally:
        os.environ.pop(_INTERFACE, None)
        if before is not None:
            os.environ[_INTERFACE] = before
