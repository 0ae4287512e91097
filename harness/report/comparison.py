"""Runs grouped for comparison: repeats into series, and series into cells."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.experiment.settings import OURS_ONLY, THEIRS_ONLY
from harness.labels import Condenser, label, strategy_of, varying
from harness.results import Results


@dataclass(frozen=True)
class Series:
    """The repeats of one framework under one set of settings."""

    name: str  # "torch", "impl", or "impl" with the settings that only it has
    settings: dict[str, Any]
    runs: pd.DataFrame  # all repeats, indexed by their number
    epochs: pd.DataFrame

    @property
    def finished(self) -> pd.DataFrame:
        return self.runs[self.runs["status"] == "ok"]

    @property
    def is_skipped(self) -> bool:
        return bool(self.runs["status"].eq("skipped").all())

    @property
    def oversubscribed(self) -> bool:
        return bool(self.runs.loc[self.runs["status"] != "skipped", "oversubscribed"].any())

    @property
    def shares_gpus(self) -> bool:
        return bool(self.runs["gpus"].lt(self.settings["workers"]).any())

    def speed_ups(self, baseline: "Series") -> "pd.Series[float]":
        """Its epoch time over this one's, for each repeat that one command finished for both."""
        mine, theirs = self.finished.align(baseline.finished, "inner", axis=0)
        ratios = theirs["epoch_time_s"] / mine["epoch_time_s"]
        return ratios[mine["invocation"] == theirs["invocation"]]

    def median(self, column: str) -> float:
        """Over the repeats that finished; NaN if none did."""
        return float(self.finished[column].median())

    def curve(self, column: str) -> "pd.Series[float]":
        """The median by epoch."""
        return self.epochs.groupby("epoch")[column].median()


@dataclass(frozen=True)
class Cell:
    """The series that differ only in framework and in the settings that torch does not have.

    A link is the exception. Torch's is never slowed, so a cell with one has no reference.
    """

    settings: dict[str, Any]
    label: str
    ours: list[Series]
    reference: Series | None

    @property
    def series(self) -> list[Series]:
        return [*self.ours, self.reference] if self.reference else self.ours

    @property
    def oversubscribed(self) -> bool:
        return any(series.oversubscribed for series in self.series)

    @property
    def is_emulated(self) -> bool:
        return bool(self.settings["link"] != "none")

    @property
    def depends_on_workers(self) -> bool:
        return any(series.runs["depends_on_workers"].notna().any() for series in self.series)

    def speed_ups(self, ours: Series) -> "pd.Series[float]":
        return ours.speed_ups(self.reference) if self.reference else pd.Series(dtype=float)

    def has_pairs_apart(self, ours: Series) -> bool:
        """Whether some repeat gives no speed-up though both finished it."""
        theirs = set(self.reference.finished.index) if self.reference else set()
        return len(theirs.intersection(ours.finished.index)) > len(self.speed_ups(ours))


@dataclass(frozen=True)
class Comparison:
    manifest: dict[str, Any]
    axes: list[str]  # the settings that differ between cells
    our_axes: list[str]  # those that differ within a cell, apart from the transport
    fixed: dict[str, Any]  # those that never differ
    cells: list[Cell]

    @property
    def has_strategies(self) -> bool:
        return any(x.runs["strategy"].ne("ddp").any() for cell in self.cells for x in cell.ours)


def compare(results: Results) -> Comparison:
    runs, given = results.runs, results.settings
    strategies = dict.fromkeys(strategy_of(cell, cell) for cell in given)
    names = [x for x in results.setting_columns if not x.startswith(("strategy.", "link."))]
    rows = [dict.fromkeys(names) | each for each in map(Condenser(given), given)]
    swept = varying(rows)
    shared = [name for name in names if name == "link" or name not in ("framework", *OURS_ONLY)]
    axes = [name for name in swept if name in shared]
    our_axes = [name for name in swept if name not in shared]

    theirs = [
        {name: x.get(name) for name in THEIRS_ONLY} for x in rows if x["framework"] == "torch"
    ]
    variants = [each for n, each in enumerate(theirs) if each not in theirs[:n]] or [{}]
    members: dict[tuple[Any, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, row in enumerate(rows):
        series_name = f"{row['framework']} {label(row, our_axes)}".strip()
        for variant in variants if row["framework"] == "impl" else [{}]:  # ours is in each cell
            members[tuple((row | variant)[name] for name in shared)][series_name].append(position)

    cells = []
    for values, by_name in members.items():
        series = {}
        for name, positions in by_name.items():
            repeats = runs.iloc[positions].set_index("repeat")
            epochs = results.epochs[results.epochs["run_id"].isin(repeats["run_id"])]
            series[name] = Series(name, rows[positions[0]], repeats, epochs)
        settings, reference = dict(zip(shared, values, strict=True)), series.pop("torch", None)
        cells.append(Cell(settings, label(settings, axes), list(series.values()), reference))
    fixed = {
        name: row[name]
        for name in names
        for row in rows
        if name not in ("framework", *swept) and row[name] is not None
    }
    fixed["strategy"] = "; ".join(filter(None, strategies)) or None
    others = [name for name in our_axes if name != "transport"]
    return Comparison(results.manifest, axes, others, fixed, cells)
