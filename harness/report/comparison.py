"""Arranging the runs of one or more results folders, for all tables, sentences and plots.

The runs are arranged twice. Cells pair our series with torch's under equal settings. A study sets
the values of the swept axis against each other. Both have only the series that tuning has kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from harness.experiment.labels import Condenser, as_asked, covers, label, setting_names, varying
from harness.experiment.settings import COOPERATION, OURS_ONLY
from harness.report.metrics import Metric
from harness.report.pairs import Cell, Pair
from harness.report.series import Group, Row, Series, all_series, are_bridged, group_by
from harness.report.study.design import Study, study_of
from harness.report.study.scaling import Scalings, scalings_of
from harness.report.study.tuning import Tuning, tune
from harness.results.reading import Results


class Folder(NamedTuple):
    """One results folder of a comparison."""

    name: str  # empty if it is the only one
    results: Results
    differences: str  # the settings in which it differs from the other folders
    grid: list[Cell]  # with every series
    cells: list[Cell]  # with those that tuning has kept, labelled by the folder's own axes
    tunings: list[Tuning]
    study: Study | None  # None if there is nothing to compare but the frameworks

    @property
    def has_both(self) -> bool:
        """Whether the sweep was to run both frameworks."""
        return len({cell["framework"] for cell in self.results.manifest.settings}) > 1

    @property
    def scalings(self) -> list[Scalings]:
        """How the simulated series' times change with the workers, if those were swept."""
        tuned = self.tunings[0].axes if self.tunings else []
        return list(scalings_of(self.study, self.cells, tuned))

    @property
    def rival(self) -> str:
        """What a title calls the torch side. It is not just DDP if torch ran other strategies."""
        is_plain = all(series.is_plain for cell in self.grid for series in cell.theirs)
        return "PyTorch" + " DDP" * is_plain


@dataclass(frozen=True, eq=False)
class Comparison:
    """The cells of one or more results folders, and the settings that tell them apart."""

    folders: list[Folder]
    axes: list[str]  # the settings that differ between cells
    our_axes: list[str]  # the settings that tell a cell's rows apart, other than the transport
    cells: list[Cell]

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The rows of runs.csv from all the folders."""
        return pd.concat(folder.results.runs for folder in self.folders)

    @cached_property
    def frameworks(self) -> list[str]:
        """The frameworks that any of the sweeps was to run, ours first."""
        manifests = (folder.results.manifest for folder in self.folders)
        return sorted({str(cell["framework"]) for x in manifests for cell in x.settings})

    @property
    def has_both(self) -> bool:
        """Whether there are runs of both frameworks to show."""
        return len(self.frameworks) > 1

    @property
    def has_strategies(self) -> bool:
        """Whether any run uses a strategy other than DDP."""
        return bool(self.runs["strategy"].dropna().ne("ddp").any())

    @property
    def has_sent_bytes(self) -> bool:
        """Whether there are bytes sent to compare, between strategies or between the frameworks."""
        theirs = self.runs[self.runs["framework"] == "torch"]
        return self.has_strategies or bool(theirs["sent_mb_per_epoch"].notna().any())

    @property
    def pairs(self) -> list[tuple[Cell, Pair]]:
        """Each pair with its cell, in the order of the tables' rows."""
        return [(cell, pair) for cell in self.cells for pair in cell.pairs]

    @property
    def metrics(self) -> list[Metric]:
        """The headline metrics of the series."""
        return list(dict.fromkeys(filter(None, (x.metric for x in all_series(self.cells)))))

    @cached_property
    def groups(self) -> list[Group]:
        """The groups that the plots show: a folder's study, or else its cells."""
        if not any(folder.study for folder in self.folders):
            return list(self.cells)
        return [
            replace(group, axes=group.axes + ["folder"] * bool(folder.name))
            for folder in self.folders
            for group in (folder.study.groups if folder.study else folder.cells)
        ]


def compare(*sweeps: Results) -> Comparison:
    """Group the runs of one or more results folders into series, cells and studies.

    The axes come from the planned settings and not from the rows, so the labels of a sweep that was
    cut short still say which runs it has.
    """
    named = dict(zip(_folder_names(sweeps), sweeps, strict=True))
    all_cells = [settings for sweep in sweeps for settings in sweep.manifest.settings]
    condensed = Condenser(all_cells, [name for sweep in sweeps for name in sweep.manifest.tune])
    names = [x for x in setting_names(list(map(condensed, all_cells))) if x != "seed"]
    plans = {
        folder: [
            {name: row.get(name) for name in names} | {"folder": folder}
            for row in map(condensed, sweep.manifest.settings)
        ]
        for folder, sweep in named.items()
    }
    # A setting that differs only between folders is no axis, since the folder's name stands for it.
    within = {name for plan in plans.values() for name in _swept(plan)}
    swept = [name for name in names if name in within]
    planned = [row for plan in plans.values() for row in as_asked(plan)]
    differences = [name for name in varying(planned) if name not in (*swept, "folder")]
    folders = [_folder(name, named[name], x, swept, differences) for name, x in plans.items()]

    axes = [*filter(_is_cell_setting, swept), *["folder"] * (len(folders) > 1)]
    # With both frameworks, a row is a series of ours, which has no backend of torch's.
    hidden = "transport", *["torch_backend"] * any(row["framework"] == "impl" for row in planned)
    our_axes = [name for name in swept if not _is_cell_setting(name) and name not in hidden]
    cells = [replace(cell, axes=axes) for folder in folders for cell in folder.cells]
    orders = {axis: list(dict.fromkeys(x.settings[axis] for x in cells)) for axis in axes}
    cells.sort(key=lambda cell: [orders[axis].index(cell.settings[axis]) for axis in axes])
    return Comparison(folders, axes, our_axes, cells)


def _folder_names(sweeps: Sequence[Results]) -> list[str]:
    """Name each folder by the shortest end of its path that is unique. A lone folder gets ""."""
    if len(sweeps) == 1:
        return [""]
    paths = [sweep.folder.resolve().parts for sweep in sweeps]
    for length in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(parts[-length:]) for parts in paths])) == len(paths):
            break
    return names


def _swept(plan: list[Row]) -> list[str]:
    """List the settings that differ among a sweep's rows. A link is always named."""
    differing = varying(as_asked(plan)) + ["link"] * any(row["link"] != "none" for row in plan)
    return [name for name in plan[0] if name in differing]


def _is_cell_setting(setting: str) -> bool:
    """Say whether a setting separates cells, as opposed to the series within a cell."""
    return not covers(("framework", "torch_backend", *OURS_ONLY, *COOPERATION), setting)


def _folder(
    name: str, sweep: Results, plan: list[Row], axes: list[str], differences: list[str]
) -> Folder:
    """Arrange one folder's runs. `plan` has a row for each of the manifest's settings.

    `axes` are the settings that any of the folders sweeps.
    """
    series = list(_series(sweep, plan, [axis for axis in axes if not _is_cell_setting(axis)]))
    swept = _swept(plan)
    grid = list(_cells(series, list(filter(_is_cell_setting, swept))))
    tunings = tune(series, [axis for axis in swept if covers(sweep.manifest.tune, axis)])
    dropped = {x for tuning in tunings for x in tuning.candidates if x is not tuning.kept}
    cells = [replace(cell, series=kept) for cell in grid if (kept := _kept(cell, dropped))]
    study = study_of([x for x in series if x not in dropped], plan, swept)
    given = {
        key: value for row in as_asked(plan) for key, value in row.items() if value is not None
    }
    return Folder(name, sweep, label(given, differences), grid, cells, tunings, study)


def _kept(cell: Cell, dropped: set[Series]) -> list[Series]:
    """List a cell's series that tuning has not dropped.

    Torch's series stay beside ours even if torch chose another value, to pair like with like.
    """
    needed = {x for ours in cell.ours if ours not in dropped for x in cell.references(ours)}
    return [series for series in cell.series if series in needed or series not in dropped]


def _series(sweep: Results, plan: list[Row], our_axes: list[str]) -> Iterator[Series]:
    """Pool a folder's runs into series, in the order of the sweep's settings."""
    runs, manifest = sweep.runs.set_index(["seed", "repeat"]), sweep.manifest
    numbers = runs["run_id"].map(manifest.runs)
    theirs = varying([row for row in plan if row["framework"] == "torch"])
    axes = {"impl": our_axes, "torch": [axis for axis in theirs if not _is_cell_setting(axis)]}
    for alike in group_by(range(len(plan)), lambda number: tuple(plan[number].values())).values():
        if not (own := runs[numbers.isin(alike)]).empty:
            row = plan[alike[0]]
            side = row["framework"] + " (torch's module)" * are_bridged(own)
            name = f"{side} {label(row, axes[row['framework']])}".strip()
            yield Series(name, row, manifest.settings[alike[0]], own, sweep)


def _cells(series: list[Series], axes: list[str]) -> Iterator[Cell]:
    """Set one folder's series of ours beside those of torch."""
    names = list(filter(_is_cell_setting, series[0].settings))
    compiling = dict.fromkeys(x.settings["torch_compile"] for x in series if x.is_torch)
    variants = [{"torch_compile": value} for value in compiling] or [{}]
    members: dict[tuple[object, ...], list[Series]] = {}
    for each in sorted(series, key=lambda x: x.is_torch):
        # A series of ours stands beside both eager and compiled torch.
        for variant in [{}] if each.is_torch else variants:
            values = tuple((each.settings | variant)[name] for name in names)
            members.setdefault(values, []).append(each)
    for values, alike in members.items():
        yield Cell(dict(zip(names, values, strict=True)), axes, alike)
