"""Which all-reduce `algorithm="auto"` means, where ranks cannot read each other's memory.

Algorithms round differently, so the choice depends only on the settings and the size, and never on
a measurement. All ranks therefore choose alike, and a resumed run keeps its bits.
"""

import functools
import math

from impl.distributed.comm.algorithms import (
    Algorithm,
    halving,
    hierarchical,
    hub,
    power_of_two_in,
    ring,
    swap,
    tree,
)
from impl.distributed.comm.mailbox import FRAME_BYTES
from impl.distributed.transports.emulated import Link, Speed, speed_of, speed_within_host

# Per transport, the size from which `ring`'s even load outweighs its many messages.
_RING_FROM_BYTES = {"shm": 256 << 10, "tcp": 256 << 10, "dask": 8 << 20, "simulated": 256 << 10}
_HUB_UP_TO_RANKS = 4  # where a tree has more hops, and saves its root one message at most
# Per transport, roughly how long the software takes to pass one message on, in seconds.
_MESSAGE_S = {"shm": 1e-4, "tcp": 1e-4, "dask": 4e-3, "simulated": 0}
# Real ranks drift apart, so in `halving` a rank's next partner may send while the last one still
# does. On emulated links, that was measured to add about a tenth to its bytes' time.
_CONTENTION = 1.1


@functools.lru_cache(maxsize=1024)
def choose(transport: str, link: Link | None, ranks: int, size: int, local: int = 1) -> Algorithm:
    """Return the algorithm that should be the fastest for `size` bytes on two or more ranks.

    A real network's speed is not known, so without a `link` fixed thresholds decide. `local` is the
    fewest of these ranks on one of the link's hosts.
    """
    if link:
        seconds = _estimates(transport, link, ranks, size, local)
        return min(seconds, key=seconds.__getitem__)
    if size >= _RING_FROM_BYTES[transport]:
        return ring
    if ranks == 2:
        return swap
    return hub if ranks <= _HUB_UP_TO_RANKS else tree


def _estimates(
    transport: str, link: Link, ranks: int, size: int, local: int
) -> dict[Algorithm, float]:
    """Estimate each algorithm's seconds for one of a series of all-reduces, as in training.

    This is the alpha-beta model. Along an algorithm's longest chain of messages, each hop costs the
    latency, and each message that has to take its turn on a link costs its bytes' time. The
    software adds to each hop, and is the limit for messages that are too short to hide it.
    """
    software_s, frame = _MESSAGE_S[transport], 0 if transport == "simulated" else FRAME_BYTES
    near = speed_within_host(link)
    far = near if local == ranks else speed_of(link, None)

    def seconds(hops: int, messages: int, message_bytes: float, speed: Speed = far) -> float:
        turn_s = max(software_s, (message_bytes + frame) * speed.byte_s)
        return hops * (speed.latency_s + software_s) + messages * turn_s

    def by_halving(count: int, total: float) -> float:
        core = power_of_two_in(count)
        total *= 1 if transport == "simulated" else _CONTENTION
        halves = [total / 2**level for level in range(1, core.bit_length())]
        return sum(seconds(2, 2, each) for each in halves + [total] * (count > core))

    levels, steps = math.log2(ranks), 2 * (ranks - 1)
    within_hosts = seconds(2 * (local - 1), 2 * (local - 1), size / local, near)
    across_hosts = by_halving(-(-ranks // local), size / local)
    return {
        **({swap: seconds(1, 1, size)} if ranks == 2 else {}),
        # The hub answers its peers in turn. While it does, the first of them send their next
        # arrays, so only the last one's array adds to the time.
        hub: seconds(2, ranks, size),
        tree: seconds(2 * math.floor(levels), 2 * math.ceil(levels), size),
        ring: seconds(steps, steps, size / ranks),
        halving: by_halving(ranks, size),
        **({hierarchical: within_hosts + across_hosts} if 1 < local < ranks else {}),
    }
