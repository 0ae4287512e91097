"""Calling an actor from any thread, in the driver or in a worker.

Dask's own proxies leave a future pending for ever when the worker is lost, and start a client in
each worker that holds one. This sends the same request and returns an ordinary future.
"""

import asyncio
from concurrent.futures import Future
from typing import Any, NamedTuple

from distributed.protocol import to_serialize


class ActorAddress(NamedTuple):
    worker: str
    key: str

    def call(self, caller: Any, method: str, *args: Any) -> Future[Any]:
        """`caller` is the Client or Worker whose connections and event loop are used."""

        async def request() -> Any:
            reply = await caller.rpc(self.worker).actor_execute(
                actor=self.key, function=method, args=[_for_the_wire(arg) for arg in args]
            )
            if reply["status"] != "OK":
                raise reply["exception"]
            return reply["result"]

        return asyncio.run_coroutine_threadsafe(request(), caller.loop.asyncio_loop)


def _for_the_wire(value: Any) -> Any:
    """Small plain values go inside the message, which is much cheaper than a frame of their own."""
    is_small = isinstance(value, int) or (isinstance(value, str | bytes) and len(value) < 4096)
    return value if is_small else to_serialize(value)
