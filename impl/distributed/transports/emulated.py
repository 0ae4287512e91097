"""A slow network, emulated over a fast transport.

Each rank has one full-duplex link to a switch: what it sends to all peers shares the bandwidth, and
so does what it receives. Bytes cross at once, stamped with when they would have arrived, and the
receiver holds them until then. So the link stays busy while both ranks compute, with no thread.
"""

import functools
import math
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from impl.arguments import is_number
from impl.distributed.comm.context import Clock
from impl.distributed.transports import Transport

MAX_LATENCY_MS = 1000

_STAMP = struct.Struct("<dq")  # when a packet arrives, on the host's clock, and its size
_PACKET_S = 0.002  # a packet is sized to take this long on the link, within `_PACKET_BYTES`
_PACKET_BYTES = range(64, 256 << 10)
_READS_AT_ONCE = 8  # or a sender that keeps ahead would hold up what is due
_NAP_S = 0.001


@dataclass(frozen=True)
class Link:
    """The speed of an emulated or simulated network, to give to `spawn` or `Trainer` as `link`.

    Each rank gets one full-duplex link to a switch. To emulate it, all ranks must be on one host.
    torch has no counterpart. A message takes

        latency_ms / 1000 + 8 * bytes / (mbit_per_s * 1e6) seconds

    Each of the two may be a list with a value for each rank, whose last holds for all further
    ranks. A message then has the mean of its two ranks' latencies, and the lower bandwidth.

    Args:
        mbit_per_s: The bandwidth in each direction, which a rank's peers have to share.
        latency_ms: The delay one way, from 0 to 1000.
        ranks_per_host: With the transport "simulated", so many consecutive ranks form a host.
            They reach each other over further links.
        host_mbit_per_s: The bandwidth of those. The default is no limit.
        host_latency_ms: Their delay.

    Examples:
        >>> def work(rank):
        ...     dist.all_reduce(impl.ones(1))
        ...     return dist.ledger()["all_reduce"].seconds
        >>> max(dist.spawn(work, nprocs=2, link=dist.Link(100, latency_ms=20))) >= 0.02
        True
    """

    mbit_per_s: float | Sequence[float]
    latency_ms: float | Sequence[float] = 0
    ranks_per_host: int = 1
    host_mbit_per_s: float = math.inf
    host_latency_ms: float = 0

    def __post_init__(self) -> None:
        for name in ("mbit_per_s", "latency_ms"):
            if isinstance(value := getattr(self, name), list | np.ndarray):
                object.__setattr__(self, name, tuple(value))  # so that a link can be hashed
        for name in ("mbit_per_s", "host_mbit_per_s"):
            self._require(name, "a number above 0", lambda x: x > 0)
        for name in ("latency_ms", "host_latency_ms"):
            self._require(name, f"from 0 to {MAX_LATENCY_MS}", lambda x: 0 <= x <= MAX_LATENCY_MS)
        self._require("ranks_per_host", "a whole number, 1 or more", lambda x: x >= 1 and not x % 1)
        if self.ranks_per_host == 1 and any(speed_within_host(self)):
            raise ValueError("host_mbit_per_s and host_latency_ms need a ranks_per_host above 1")

    @property
    def seconds_per_byte(self) -> float:
        """The time for which one byte occupies the link, or the slowest of the ranks' links."""
        return speed_of(self, None).byte_s

    def _require(self, name: str, expected: str, accepts: Callable[[Any], bool]) -> None:
        value = getattr(self, name)
        values = value if isinstance(value, tuple) and "host" not in name else (value,)
        if not (values and all(is_number(each) and accepts(each) for each in values)):
            raise ValueError(f"{name} must be {expected}, got {value!r}")


class Speed(NamedTuple):
    """The speed of one link."""

    byte_s: float  # the time for which one byte occupies it
    latency_s: float


def speed_of(link: Link, rank: int | None) -> Speed:
    """Return the speed of a rank's link to the switch. None gives the worst of all ranks."""
    rates, delays = np.atleast_1d(link.mbit_per_s), np.atleast_1d(link.latency_ms)
    if rank is not None:
        rates, delays = (values[: rank + 1][-1:] for values in (rates, delays))
    return Speed(8e-6 / float(rates.min()), float(delays.max()) / 1000)


def speed_within_host(link: Link) -> Speed:
    """Return the speed of the links among the ranks of a host."""
    return Speed(8e-6 / link.host_mbit_per_s, link.host_latency_ms / 1000)


@dataclass
class _Lane:
    """What is under way between this rank and one peer."""

    unsent_stamp: bytes = b""
    unsent: int = 0  # bytes of the packet that is being written
    stamp: bytearray = field(default_factory=lambda: bytearray(_STAMP.size))
    packet: memoryview | None = None  # the one being read, or None while a stamp is being read
    filled: int = 0  # bytes so far of that packet or stamp
    # The packets that the carrier has brought, each with the time at which it is due.
    delayed: deque[tuple[float, memoryview]] = field(default_factory=deque)
    admitted: memoryview = field(default_factory=lambda: memoryview(b""))  # what is left to read
    admitted_at: float = 0  # when that may be read
    error: OSError | None = None  # raised once all that came before it has been read


class EmulatedLink:
    """A `Transport` that delays the bytes of another. All ranks' clocks must show the same time."""

    def __init__(self, carrier: Transport, link: Link, rank: int, clock: Clock) -> None:
        self.name, self.spin_s = carrier.name, carrier.spin_s
        self._carrier, self._clock = carrier, clock
        self._byte_s, own_s = speed_of(link, rank)
        self._latency_to = functools.cache(
            lambda peer: (own_s + speed_of(link, peer).latency_s) / 2
        )
        ideal = _PACKET_S / link.seconds_per_byte if link.seconds_per_byte else math.inf
        self._packet_bytes = int(min(max(ideal, _PACKET_BYTES.start), _PACKET_BYTES.stop))
        self._lanes: defaultdict[int, _Lane] = defaultdict(_Lane)
        self._sent_until = self._received_until = -math.inf  # when each direction is free again
        self._arrived_by = -math.inf  # all that this rank has written

    def write(self, peer: int, parts: Sequence[memoryview]) -> int:
        """Pass bytes on at once, in packets that are stamped with their time of arrival."""
        lane, total = self._lanes[peer], 0
        for part in parts:
            while part:
                if not lane.unsent:
                    size = lane.unsent = min(len(part), self._packet_bytes)
                    start = max(self._sent_until, self._clock.now())
                    self._sent_until = start + size * self._byte_s
                    arrival = self._sent_until + self._latency_to(peer)
                    lane.unsent_stamp = _STAMP.pack(arrival, size)
                    self._arrived_by = max(self._arrived_by, arrival)
                stamp = lane.unsent_stamp
                count = self._carrier.write(peer, [memoryview(stamp), part[: lane.unsent]])
                if not count:
                    return total
                lane.unsent_stamp, count = stamp[count:], max(0, count - len(stamp))
                lane.unsent, part, total = lane.unsent - count, part[count:], total + count
        return total

    def read(self, peer: int, into: memoryview) -> int:
        """Read the bytes that are due. A lost connection is raised only after all of them."""
        lane, total, now = self._lanes[peer], 0, self._clock.now()
        if not self._admit(lane, now):  # what is due goes first, while it is in the cache
            self._drain(peer, lane)
        while total < len(into) and self._admit(lane, now):
            count = min(len(into) - total, len(lane.admitted))
            into[total : total + count] = lane.admitted[:count]
            lane.admitted, total = lane.admitted[count:], total + count
        if lane.error and not (total or lane.delayed or lane.admitted):
            raise lane.error
        return total

    def is_carrying(self, senders: Collection[int]) -> bool:
        """Return whether bytes from one of those peers are on their way to this rank."""
        lanes = filter(None, map(self._lanes.get, senders))
        return any(lane.delayed or lane.admitted for lane in lanes)

    def is_sending(self) -> bool:
        """Return whether bytes that this rank has written have yet to arrive."""
        return self._clock.now() < self._arrived_by

    def sleep(self, waited: float, senders: Collection[int], receivers: Collection[int]) -> None:
        """Sleep as the carrier does, but only briefly while a packet will soon be due."""
        if self.is_carrying(senders):
            self._clock.sleep(min(waited / 50, _NAP_S))
        else:
            self._carrier.sleep(waited, senders, receivers)

    def close(self) -> None:
        """Close the carrier."""
        self._carrier.close()

    def _drain(self, peer: int, lane: _Lane) -> None:
        """Take packets from the carrier early, since its small buffer would limit the rate."""
        for _ in range(_READS_AT_ONCE):
            if lane.error:
                return
            into = lane.packet or memoryview(lane.stamp)
            try:
                count = self._carrier.read(peer, into[lane.filled :])
            except OSError as error:
                lane.error, count = error, 0
            if not count:
                return
            lane.filled += count
            if lane.filled == len(into):
                arrival, size = _STAMP.unpack(lane.stamp)
                if lane.packet:
                    lane.delayed.append((arrival, lane.packet))
                    lane.packet = None
                else:
                    lane.packet = np.empty(size, np.uint8).data
                lane.filled = 0

    def _admit(self, lane: _Lane, now: float) -> bool:
        """Return whether a lane has bytes to read, after admitting its next packet if that is due.

        A packet queues on this rank's link behind those that were admitted from other peers.
        """
        if not lane.admitted and lane.delayed and lane.delayed[0][0] <= now:
            arrival, packet = lane.delayed.popleft()
            self._received_until = max(arrival, self._received_until + len(packet) * self._byte_s)
            lane.admitted, lane.admitted_at = packet, self._received_until
        return bool(lane.admitted) and lane.admitted_at <= now
