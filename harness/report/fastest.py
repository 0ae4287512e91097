"""Finding each framework's best use of a number of cores, and where more workers did not help.

The main table pairs runs with equal workers and threads. That flatters a framework whose rival
scales badly, since the rival's user would simply choose another setting. Here each gets its best.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from harness.experiment.labels import label, varying
from harness.experiment.settings import COOPERATION, OURS_ONLY, THEIRS_ONLY
from harness.report.comparison import Comparison
from harness.report.pairs import Cell
from harness.report.series import Series, all_series, group_by
from harness.report.table import Table, median_text, ratio_text, setting_text

# The settings that say how the work is done, rather than which model is trained on which batches.
_MEANS = ("workers", "threads", "link", *COOPERATION, *OURS_ONLY, *THEIRS_ONLY)
# The settings that matter only where several workers cooperate.
_COOPERATION = (*COOPERATION, "torch_backend")


class Choice(NamedTuple):
    """A series, and the settings that tell it from the others that could have been chosen."""

    series: Series
    label: str  # such as "workers=1 threads=2"


class Fastest(NamedTuple):
    """Each framework's fastest series among those that need at most `cores` cores."""

    cores: int
    ours: Choice
    theirs: Choice

    @property
    def speed_ups(self) -> "pd.Series[float]":
        """Torch's epoch time over ours, for each seed and repeat that one command timed."""
        return self.ours.series.speed_ups(self.theirs.series)


class Scaling(NamedTuple):
    """A series on several workers, with its median speed as a multiple of one worker's."""

    series: Series
    speed_up: float


def fastest_at_equal_cores(cells: Sequence[Cell]) -> Iterator[Fastest]:
    """Yield both frameworks' fastest series, for each problem and each number of cores in use.

    A problem is a combination of all the settings that decide what is trained, such as the model
    and the batch size. One for which neither framework had a choice is left out.
    """
    fair = filter(_is_fair, _timed_series(cells))
    for rivals in group_by(fair, lambda x: x.key_without("framework", *_MEANS)).values():
        sides = [[x for x in rivals if x.settings["framework"] == y] for y in ("impl", "torch")]
        if max(map(len, sides)) > 1:
            for cores in sorted(set(map(_cores, rivals))):
                ours, theirs = (_fastest_of(side, cores) for side in sides)
                if ours and theirs:
                    yield Fastest(cores, ours, theirs)


def scalings(cells: Sequence[Cell]) -> Iterator[Scaling]:
    """Yield each series on several workers that one command timed beside the same on one worker.

    If no single worker ran with the series' transport, algorithm and strategy, it is compared with
    one that ran with others.
    """
    timed = _timed_series(cells)
    singles = [series for series in timed if series.settings["workers"] == 1]
    alike = {x.key_without("workers"): x for x in singles}
    similar = {x.key_without("workers", *_COOPERATION): x for x in reversed(singles)}
    for series in (x for x in timed if x.settings["workers"] > 1):
        single = alike.get(series.key_without("workers"))
        single = single or similar.get(series.key_without("workers", *_COOPERATION))
        if single and not (ratios := series.speed_ups(single)).empty:
            yield Scaling(series, float(ratios.median()))


def problem_axes(axes: list[str]) -> list[str]:
    """List the swept settings that decide what is trained, and so must be equal in a comparison."""
    return [axis for axis in axes if axis not in _MEANS]


def fastest_table(comparison: Comparison) -> Table | None:
    """Build the table "Fastest at equal cores", or return None if no framework had a choice."""
    axes = problem_axes(comparison.axes)
    rows = [
        [
            *(setting_text(best.ours.series.settings[axis]) for axis in axes),
            str(best.cores),
            ratio_text(best.speed_ups),
            best.ours.series.parity,
            best.ours.label,
            best.theirs.label,
            " / ".join(
                median_text(side.series.values("epoch_time_s"), ".3f")
                for side in (best.ours, best.theirs)
            ),
        ]
        for best in fastest_at_equal_cores(comparison.cells)
    ]
    headings = ["cores", "speed-up", "parity", "impl's fastest", "torch's fastest", "epoch s"]
    notes = [
        "Each framework has its fastest setting in the sweep whose workers x threads fit the "
        "cores. To let it use the cores either way, sweep both workers and threads."
    ]
    title = "Fastest at equal cores"
    return Table(title, [*axes, *headings], len(axes) + 1, rows, notes) if rows else None


def _timed_series(cells: Iterable[Cell]) -> list[Series]:
    """List each series that has a finished run on a real link, once even if it is in two cells."""
    real = all_series(cell for cell in cells if cell.clock == "real")
    return [series for series in dict.fromkeys(real) if not series.finished.empty]


def _is_fair(series: Series) -> bool:
    """Say whether a series had its own engine and a core for each thread, and agrees with DDP."""
    has_failed = series.has_own_parity and series.parity == "fail"
    differs = series.is_lossy or series.is_bridged or has_failed
    return series.settings["device"] == "cpu" and not series.oversubscribed and not differs


def _cores(series: Series) -> int:
    """Return how many cores a series needs, which is its workers times their threads."""
    return int(series.settings["workers"] * series.settings["threads"])


def _fastest_of(candidates: list[Series], cores: int) -> Choice | None:
    """Choose the series with the least median epoch time among those that fit the cores, if any."""
    if not (fitting := [series for series in candidates if _cores(series) <= cores]):
        return None
    best = min(fitting, key=lambda series: (series.values("epoch_time_s").median(), _cores(series)))
    names = ["workers", "threads", *varying([series.settings for series in candidates])]
    return Choice(best, label(best.settings, names))
