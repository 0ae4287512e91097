"""Calling a worker or an actor, from the driver or from another worker.

Dask's own proxies leave a future pending for ever when the worker is lost, and start a client in
each worker that holds one. These send the same requests, and fail when the connection does.
"""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from distributed.protocol import to_serialize

R = TypeVar("R")

SILENCE_S = 60  # how long a live worker may take to answer


class ActorAddress(NamedTuple):
    worker: str
    key: str

    async def call(self, caller: Any, method: str, *args: Any) -> Any:
        wired = [_for_the_wire(arg) for arg in args]
        reply = await request(
            caller, self.worker, "actor_execute", actor=self.key, function=method, args=wired
        )
        if reply["status"] != "OK":
            raise reply["exception"]
        return reply["result"]


async def request(caller: Any, worker: str, op: str, **fields: Any) -> Any:
    """`caller` is the Client or Worker whose connections are used.

    A client may be able to reach only the scheduler, so it goes that way unless told otherwise.
    """
    if not getattr(caller, "direct_to_workers", True):
        return await caller.scheduler.proxy(msg={"op": op, **fields}, worker=worker)
    return await getattr(caller.rpc(worker), op)(**fields)


def start(client: Any, work: Coroutine[Any, Any, R]) -> Future[R]:
    """Run it on the client's event loop."""
    return asyncio.run_coroutine_threadsafe(work, client.loop.asyncio_loop)


def _for_the_wire(value: Any) -> Any:
    """Small plain values go inside the message, which is much cheaper than a frame of their own."""
    is_small = isinstance(value, int) or (isinstance(value, str | bytes) and len(value) < 4096)
    return value if is_small else to_serialize(value)
