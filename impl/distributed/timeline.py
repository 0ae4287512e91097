"""What each rank was doing when: computing, communicating or waiting for a peer."""

import json
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from impl import dtypes
from impl.creation import tensor
from impl.distributed.collectives import barrier, broadcast
from impl.distributed.objects import all_gather_states
from impl.distributed.world import initialized_world
from impl.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"compute": "#0072B2", "communication": "#CC79A7", "waiting": "#CCCCCC"}
_US = 1e6


class Span(NamedTuple):
    rank: int
    activity: str  # "compute", "communication" or "waiting"
    call: str  # such as "all_reduce". Empty for compute.
    start: float  # in seconds, as is the next
    end: float


class Timeline:
    """All ranks enter it together. After the block, each has the `spans` of all."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.spans = list(spans)

    def __enter__(self) -> Self:
        world = initialized_world()
        if world.station.ledger.calls is not None:
            raise RuntimeError("another Timeline is being recorded")
        barrier()
        origin = tensor(time.perf_counter(), dtype=dtypes.float64)
        if len(set(world.job.plan.hosts)) == 1:  # whose ranks share a clock
            broadcast(origin, 0)
        self._origin, self._entered = origin.item(), time.perf_counter()
        world.station.ledger.calls, world.station.wire.waiter.idle = [], []
        return self

    def __exit__(self, error: object, *_: Any) -> None:
        ended, world = time.perf_counter(), initialized_world()
        ledger, waiter = world.station.ledger, world.station.wire.waiter
        calls, idle, ledger.calls, waiter.idle = ledger.calls or [], waiter.idle or [], None, None
        if error is None:
            mine = [
                (world.job.rank, activity, call, start - self._origin, end - self._origin)
                for activity, call, start, end in _divide(self._entered, ended, calls, idle)
                if end > start
            ]
            self.spans = [Span(*span) for spans in all_gather_states(mine) for span in spans]

    def save(self, path: str | os.PathLike[str]) -> None:
        """A Chrome trace file, which Perfetto opens too."""
        names = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": r, "args": {"name": f"rank {r}"}}
            for r in self._ranks()
        ]
        events = [
            {"ph": "X", "name": f"{span.activity} {span.call}".strip(), "cat": span.activity}
            | {"pid": 0, "tid": span.rank, "ts": span.start * _US}
            | {"dur": (span.end - span.start) * _US}
            for span in self.spans
        ]
        write_atomically(Path(path), json.dumps({"traceEvents": names + events}).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """What `save` wrote."""
        events = [x for x in json.loads(Path(path).read_bytes())["traceEvents"] if x["ph"] == "X"]
        return cls(
            Span(
                x["tid"],
                x["cat"],
                x["name"].partition(" ")[2],
                x["ts"] / _US,
                (x["ts"] + x["dur"]) / _US,
            )
            for x in events
        )

    def plot(self, path: str | os.PathLike[str]) -> None:
        """A picture with a row for each rank."""
        from matplotlib.figure import Figure

        figure = Figure((9, 1.2 + 0.35 * len(self._ranks())), layout="constrained")
        self.draw(figure.subplots())
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path, dpi=130)

    def draw(self, axes: "Axes") -> None:
        """The same on matplotlib axes of yours."""
        ranks = self._ranks()
        for rank in ranks:
            for activity, colour in _COLOURS.items():
                own = [x for x in self.spans if (x.rank, x.activity) == (rank, activity)]
                bars = [(x.start * 1000, (x.end - x.start) * 1000) for x in own]
                label = None if rank else activity
                axes.broken_barh(bars, (rank - 0.4, 0.8), color=colour, linewidth=0, label=label)
        axes.set_yticks(ranks, [f"rank {rank}" for rank in ranks])
        axes.set(xlabel="milliseconds", ylim=(len(ranks) - 0.5, -0.5))
        axes.margins(x=0)
        axes.set_xlim(left=0)

    def _ranks(self) -> list[int]:
        return sorted({span.rank for span in self.spans})


def _divide(
    now: float, end: float, calls: list[tuple[str, float, float]], idle: list[list[float]]
) -> Iterator[tuple[str, str, float, float]]:
    """Time outside the calls is compute. Within one, what is not idle is communication."""
    pauses = deque(idle)
    for call, started, ended in calls:
        yield "compute", "", now, started
        now = max(now, started)
        while pauses and pauses[0][1] <= ended:
            paused, resumed = pauses.popleft()
            if paused >= now:
                yield "communication", call, now, paused
                yield "waiting", call, paused, resumed
                now = resumed
        yield "communication", call, now, ended
        now = ended
    yield "compute", "", now, end
