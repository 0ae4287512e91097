"""The units in which the report pools runs.

Runs that differ only in seed and repeat form a `Series`. Series that are shown side by side form a
`Group`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import pandas as pd

from harness.experiment.choices.tasks import Target, target_of
from harness.experiment.counterparts import EXACT, reference_name, sends_less
from harness.experiment.labels import Columns, by_rank, covers, label
from harness.parity.checking import BY_DESIGN
from harness.report.metrics import Metric
from harness.results.reading import Results

T = TypeVar("T")
K = TypeVar("K")
# A run's settings, with its folder's name and without its seed. The strategy, the link and the
# compute are each condensed into one text.
Row = dict[str, Any]
Clock = Literal["real", "emulated", "simulated"]  # Times of two kinds never share an axis.


@dataclass(frozen=True, eq=False)
class Series:
    """The runs of one framework under one combination of settings, over all seeds and repeats."""

    name: str  # tells it from the others of its group, such as "torch" or "impl transport=tcp"
    settings: Row
    columns: Columns  # the settings as the manifest has them, with the first seed
    runs: pd.DataFrame  # indexed by seed and repeat
    results: Results

    @cached_property
    def finished(self) -> pd.DataFrame:
        """The rows of the runs whose status is ok."""
        return self.runs[self.runs["status"] == "ok"]

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        """The rows of evaluations.csv that belong to the finished runs."""
        rows = self.results.evaluations
        return rows[rows["run_id"].isin(self.finished["run_id"])]

    @property
    def is_torch(self) -> bool:
        """Whether the runs are torch's."""
        return bool(self.settings["framework"] == "torch")

    @property
    def is_simulated(self) -> bool:
        """Whether the runs' times are virtual."""
        return bool(self.columns["transport"] == "simulated")

    @property
    def has_fixed_times(self) -> bool:
        """Whether the times follow from the settings alone, so that any command gets the same."""
        return any(
            self.columns.get(f"compute.{x}_ms", "none") != "none" for x in ("step", "sample")
        )

    @property
    def is_bridged(self) -> bool:
        """Whether the runs are ours, but torch computed them, since the model is torch's alone."""
        return are_bridged(self.runs)

    @cached_property
    def metric(self) -> Metric | None:
        """The headline metric, which is the first that was measured, or None if none was."""
        metrics = (Metric(*item) for item in self.results.manifest.metrics.items())
        return next((x for x in metrics if not self.values(x.column).empty), None)

    @property
    def target(self) -> Target | None:
        """The value of a metric that the runs were to reach, if there is one."""
        return target_of(self.columns)

    @cached_property
    def failures(self) -> str:
        """The runs that did not finish, as a text such as "failed" or "1 of 3 diverged", or ""."""
        counts, total = Counter(x for x in self.runs["status"] if x != "ok"), len(self.runs)
        return ", ".join(x if n == total else f"{n} of {total} {x}" for x, n in counts.items())

    @property
    def is_skipped(self) -> bool:
        """Whether all the runs were skipped."""
        return self.failures == "skipped"

    @property
    def parity(self) -> str:
        """The parity outcome of the runs taken together."""
        return pooled_parity(self.runs["parity"])

    @property
    def has_own_parity(self) -> bool:
        """Whether the runs' verdicts judge them. Those of an oracle only repeat ours."""
        return not self.is_torch or self.columns["strategy"] in EXACT

    @property
    def departs(self) -> bool:
        """Whether the strategy computes something that no strategy of torch does, by design."""
        return any(str(detail).startswith(BY_DESIGN) for detail in self.runs["parity_detail"])

    @property
    def is_lossy(self) -> bool:
        """Whether the strategy computes something other than DDP by design, to send less."""
        return self.departs or sends_less(self.columns["strategy"])

    @property
    def is_plain(self) -> bool:
        """Whether the strategy is ddp."""
        return bool(self.columns["strategy"] == "ddp")

    @property
    def is_over_ours(self) -> bool:
        """Whether the runs are torch's, and were to use our backend."""
        return bool(self.columns["torch_backend"] == "rankwise")

    @property
    def means(self) -> str:
        """What a series of torch ran, such as "ZeroRedundancyOptimizer over rankwise"."""
        is_named = self.is_over_ours and self.settings["workers"] > 1
        return reference_name(self.columns) + " over rankwise" * is_named

    def is_reference_for(self, ours: "Series") -> bool:
        """Say whether this series of torch follows one of ours, wherever it has a setting at all.

        Plain DDP follows every strategy.
        """
        names = ["transport", "algorithm", *["strategy"] * (not self.is_plain)]
        followed = {k: x for k, x in self.settings.items() if covers(names, k) and x is not None}
        return followed.items() <= ours.settings.items()

    @cached_property
    def oversubscribed(self) -> bool:
        """Whether, in any run that was not skipped, ranks had to share a core or a GPU."""
        return bool(self.runs.loc[self.runs["status"] != "skipped", "oversubscribed"].any())

    @property
    def shares_gpus(self) -> bool:
        """Whether any run had fewer GPUs than workers."""
        return bool(self.runs["gpus"].lt(self.settings["workers"]).any())

    @property
    def transport_suffix(self) -> str:
        """A text such as " over shm", or "" if the name has the transport or none was used."""
        used = self.distinct_text("transport_used")
        return "" if used in ("", "none") or f"transport={used}" in self.name else f" over {used}"

    def key_without(self, *names: str) -> frozenset[tuple[str, Any]]:
        """Return the settings other than `names` and their options, as a key to group series."""
        return frozenset(item for item in self.settings.items() if not covers(names, item[0]))

    def distinct_text(self, column: str) -> str:
        """Join a column's distinct texts with commas. Older results may lack the column."""
        return ", ".join(self.runs[column].dropna().unique()) if column in self.runs else ""

    def values(self, column: str) -> "pd.Series[float]":
        """Return a column's values for the finished runs, without those that were not measured."""
        return self.finished[column].dropna() if column in self.runs else pd.Series(dtype=float)

    def to_target(self, column: str) -> "pd.Series[float]":
        """Return a column of evaluations.csv at the evaluation that first met the target, by run.

        The value is infinite for a finished run that missed the target, and is left out if the
        table lacks it. Without a target, there are no values.
        """
        if not self.target:
            return pd.Series(dtype=float)
        steps, rows = self.finished.set_index("run_id")["steps_to_target"], self.evaluations
        met = rows[rows["step"] == rows["run_id"].map(steps)].groupby("run_id")[column].first()
        return met.reindex(steps.index).astype(float).mask(steps.isna(), math.inf).dropna()

    @cached_property
    def seconds_to_target(self) -> "pd.Series[float]":
        """The training time that each finished run needed to reach the target.

        The column `time_to_target_s` is not used, because it includes evaluation, in which some
        strategies communicate and others do not.
        """
        return self.to_target("training_time_s")

    def speed_ups(self, baseline: "Series") -> "pd.Series[float]":
        """Return the baseline's epoch time over this series', for each seed and repeat.

        A machine's speed drifts, so measured times are paired only if one command took both.
        """
        ours, theirs = self.finished.align(baseline.finished, "inner", axis=0)
        ratios = theirs["epoch_time_s"] / ours["epoch_time_s"]
        is_fixed = self.has_fixed_times and baseline.has_fixed_times
        return ratios[(ours["invocation"] == theirs["invocation"]) | is_fixed]


@dataclass(frozen=True, eq=False)
class Group:
    """Series that are shown side by side, because they ran under the same conditions."""

    settings: Row  # Those that are named in `axes` hold for all the series.
    axes: list[str]  # the settings that tell this group from the others
    series: list[Series]

    @property
    def label(self) -> str:
        """The values of the axes, such as "workers=2"."""
        return self.label_without()

    def label_without(self, *names: str) -> str:
        """Describe the group by its axes other than `names`."""
        link = "no emulated link" if self.clock == "real" else self.settings["link"]
        axes = [axis for axis in self.axes if axis not in names]
        words = (link if axis == "link" else label(self.settings, [axis]) for axis in axes)
        return " ".join(filter(None, words))

    @property
    def title(self) -> str:
        """The label, with a star if all the series are oversubscribed."""
        return (self.label + " *" * all(series.oversubscribed for series in self.series)).strip()

    def starred_name(self, series: Series) -> str:
        """Return a series' name, with a star if it is oversubscribed and the title has none."""
        return series.name + " *" * (series.oversubscribed and self.title == self.label)

    @property
    def ours(self) -> list[Series]:
        """The series of impl."""
        return [series for series in self.series if not series.is_torch]

    @property
    def theirs(self) -> list[Series]:
        """The series of torch."""
        return [series for series in self.series if series.is_torch]

    @property
    def metric(self) -> Metric | None:
        """The headline metric, or None if no run has finished."""
        return next(filter(None, (series.metric for series in self.series)), None)

    @property
    def target(self) -> Target | None:
        """The value of a metric that the runs were to reach, if there is one."""
        return self.series[0].target

    @property
    def oversubscribed(self) -> bool:
        """Whether ranks had to share a core or a GPU in any of the series."""
        return any(series.oversubscribed for series in self.series)

    @property
    def clock(self) -> Clock:
        """What the times are: real, slowed to an emulated link, or simulated."""
        if self.series[0].is_simulated:
            return "simulated"
        return "real" if self.settings["link"] == "none" else "emulated"

    @property
    def is_emulated(self) -> bool:
        """Whether real runs were slowed to an emulated link."""
        return self.clock == "emulated"

    @property
    def is_simulated(self) -> bool:
        """Whether the runs' times are virtual."""
        return self.clock == "simulated"

    @property
    def has_uniform_link(self) -> bool:
        """Whether there is a link, with one bandwidth and one latency between all ranks."""
        columns = self.series[0].columns
        options = [value for name, value in columns.items() if name.startswith("link.")]
        return len(options) == 2 and not any(isinstance(value, str) for value in options)

    @property
    def bandwidth(self) -> float:
        """The least bandwidth of any rank's link, in Mbit/s."""
        return min(by_rank(self.series[0].columns["link.mbit_per_s"]))

    @property
    def latency(self) -> float:
        """The greatest latency of any rank's link, in milliseconds."""
        return max(by_rank(self.series[0].columns["link.latency_ms"]))

    @property
    def depends_on_workers(self) -> bool:
        """Whether another worker count would change some run's result by more than rounding."""
        return any(series.runs["depends_on_workers"].notna().any() for series in self.series)

    def name_of(self, series: Series) -> str:
        """Return a series' name with the cell's label, such as "impl workers=2"."""
        return f"{series.name} {self.label}".strip()


def are_bridged(runs: pd.DataFrame) -> bool:
    """Say whether torch computed any run of impl among these rows of runs.csv."""
    return bool((runs["framework"].eq("impl") & runs["computed_by"].eq("torch")).any())


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Collect items into lists by their key. Keys and items keep their order of appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def all_series(groups: Iterable[Group]) -> list[Series]:
    """List the series of all the groups, torch's included."""
    return [series for group in groups for series in group.series]


def series_by_name(groups: Iterable[Group]) -> dict[str, list[Series]]:
    """Collect the series of several groups by name, such as "torch" or "impl transport=tcp"."""
    return group_by(all_series(groups), lambda series: series.name)


def pooled_parity(outcomes: Iterable[str]) -> str:
    """Combine parity outcomes into one: "fail" outweighs "pass", which outweighs "unchecked"."""
    return min(outcomes, key=("fail", "pass", "unchecked").index)


def without_links(groups: Iterable[Group], measured: str = "status") -> Iterator[Group]:
    """Merge the groups that differ only in their link, for plots that show no times.

    A link changes only times and rounding, so one series can stand for all links. The one with the
    most finished runs that have the column `measured` is taken, and among equals the one on the
    real link. An asynchronous strategy is the exception, so its groups stay apart.
    """

    def hidden(group: Group) -> list[str]:
        return ["link"] * all(series.values("staleness").empty for series in group.series)

    for alike in group_by(groups, lambda group: group.label_without(*hidden(group))).values():
        best = [
            max(by_link, key=lambda x: (len(x.values(measured)), x.settings["link"] == "none"))
            for by_link in series_by_name(alike).values()
        ]
        best.sort(key=lambda series: series.is_torch)
        yield Group(
            alike[0].settings, [x for x in alike[0].axes if x not in hidden(alike[0])], best
        )
