"""The figures of an interval of training or of an evaluation, pooled over all ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import impl
import impl.distributed as dist
from impl.distributed.world import initialized_world
from impl.parallel.base import Staleness
from impl.parallel.mesh import all_gather_stacked
from impl.parallel.objective import Sums

_NOT_STALE = Staleness()
_TIMES = ("seconds", "compute_s", "communication_s")


@dataclass(frozen=True)
class Stats:
    """Samples, losses, metrics, times and bytes, which are the same on every rank and add up.

    Real and virtual times do not add up, so a sum that has both has NaN for its times.
    """

    samples: int = 0
    sums: Mapping[str, float] = field(default_factory=dict)  # Of the loss and each metric, by name.
    seconds: float = 0.0  # The slowest rank's time.
    compute_s: float = 0.0  # The mean over the ranks.
    communication_s: float = 0.0  # The mean over the ranks.
    payload_bytes: int = 0  # The most that one rank handed to all-reduces.
    sent_bytes: int = 0  # The total of all ranks.
    denominators: Mapping[str, float] = field(default_factory=dict)  # What the sums are divided by.
    misweighted: int = 0  # How often the loss of a part of a batch had an unknown denominator.
    stale_updates: int = 0  # The updates that a parameter server made.
    staleness: int = 0  # The sum of their staleness.
    simulated: int = 0  # How many of its intervals have virtual times.

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Stats":
        """Read stats from a checkpoint. If it has no denominators, they are the sample count."""
        return cls(**{"denominators": dict.fromkeys(saved["sums"], saved["samples"]), **saved})

    def __add__(self, other: "Stats") -> "Stats":
        totals: dict[str, Any] = {}
        for name, ours in vars(self).items():
            theirs = vars(other)[name]
            if isinstance(ours, Mapping):
                totals[name] = {key: ours.get(key, 0) + each for key, each in theirs.items()}
            else:
                totals[name] = ours + theirs
        if totals["simulated"] and any(x.seconds and not x.simulated for x in (self, other)):
            totals |= dict.fromkeys(_TIMES, math.nan)
        return Stats(**totals)

    @property
    def means(self) -> dict[str, float]:
        """Each figure's mean. If nothing was counted, the loss is NaN and a metric is left out."""
        counted = {name: x / n for name, x in self.sums.items() if (n := self.denominators[name])}
        return {"loss": math.nan, **counted} if self.sums else {}


class Meter:
    """A stopwatch for an interval, which also reads the ledger. All ranks start one together."""

    def __init__(self, device: impl.device) -> None:
        self._device = device
        self._await_device()
        self._world = initialized_world()
        self._world.default.communicator.start_together()
        self._before, self._started = dist.ledger(), dist.now()

    def stop(
        self, samples: int, names: Sequence[str], sums: Sums, stale: Staleness = _NOT_STALE
    ) -> Stats:
        """Pool this rank's samples, sums, time and traffic with those of all other ranks."""
        self._await_device()
        seconds = dist.now() - self._started
        spent = {kind: total - self._before[kind] for kind, total in dist.ledger().items()}
        traffic = sum(spent.values(), dist.Traffic())
        counters = [samples, seconds, traffic.seconds, spent["all_reduce"].payload_bytes]
        row = impl.tensor([*counters, traffic.sent_bytes, *stale, *sums.read()], dtype=impl.float64)
        table = all_gather_stacked(row).numpy().T
        counts, times, waits, payloads, sent, updates, staleness, misweighted, *figures = table
        totals = [float(column.sum()) for column in figures]
        return Stats(
            int(counts.sum()),
            dict(zip(names, totals[::2], strict=True)),
            float(times.max()),
            float((times - waits).mean()),
            float(waits.mean()),
            int(payloads.max()),
            int(sent.sum()),
            dict(zip(names, totals[1::2], strict=True)),
            int(misweighted.sum()),
            int(updates.sum()),
            int(staleness.sum()),
            int(self._world.is_simulated),
        )

    def _await_device(self) -> None:
        """Wait for the work that is queued on a GPU, so that the clock counts it."""
        if self._device.type == "cuda":
            impl.cuda.synchronize(self._device)
