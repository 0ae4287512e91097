"""The plots of a study's outcome: each ranking with all its runs, and the grid that was tuned."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from harness.report.comparison import Folder
from harness.report.plots.drawing import (
    Palette,
    Plot,
    Style,
    add_legend,
    label_axes,
    panel_grid,
    star_note,
    wrapped,
)
from harness.report.plots.lines import Chart, Line, Panel, line_pages, log_scale, ticks_at
from harness.report.series import Series, group_by
from harness.report.study.ranking import Criterion, Ranking, criteria_text
from harness.report.study.tuning import Tuning, across_links, validation_losses
from impl.arguments import is_number

_ROW_IN = 0.27  # the height of a contender's row, in inches
_MAX_ROWS = 30  # on a page
_MAX_PAGES = 8
_ABSENT_AT = 1.04  # where runs without a value are marked, as a share of the panel's width


def ranking(folders: list[Folder], palette: Palette) -> Plot:
    """Plot the figure that each study ranks by, with a panel for each set of conditions."""
    titled = [
        (f"{folder.name} {each.group.title}".strip(), each)
        for folder in folders
        if folder.study
        for each in folder.study.rankings
    ]
    rows = max(len(_shown(each)) for _, each in titled)
    size = 3 * min(4, _MAX_ROWS // rows)
    starts = range(0, min(len(titled), size * _MAX_PAGES), size)
    is_cut = len(titled) > size * _MAX_PAGES or any(len(x.contenders) > rows for _, x in titled)
    return Plot(
        "ranking",
        "Ranking",
        f"Ranked {criteria_text(each for _, each in titled)}. A dot is one run, and a bar or a "
        "stroke the median. Runs without a value are marked beside the panel. Each panel has its "
        "own scale."
        + star_note([each.group for _, each in titled])
        + " Only the table has all the rows." * is_cut,
        [_ranking_page(titled[n : n + size], palette) for n in starts],
    )


def _shown(ranking: Ranking) -> list[Series]:
    """Return a ranking's contenders, or only the best if they are too many for a page."""
    if len(ranking.contenders) <= _MAX_ROWS:
        return ranking.contenders
    return (ranking.ranked or ranking.contenders)[:_MAX_ROWS]


def _ranking_page(titled: list[tuple[str, Ranking]], palette: Palette) -> Figure:
    """Draw rankings side by side. If they have the same contenders, those are named once."""
    names = {tuple(map(each.group.starred_name, _shown(each))) for _, each in titled}
    height_in = 0.25 + _ROW_IN * max(map(len, names))
    titles = [title for title, _ in titled]
    figure, grid = panel_grid(titles, (height_in, height_in), share_y=len(names) == 1)
    for axes, (_, each) in zip(grid, titled, strict=True):
        _draw_ranking(axes, each, palette)
    figure.set_layout_engine("constrained", wspace=0.07)  # so that a mark is nearest its own panel
    label_axes(figure, "x", [each.criterion.axis_label for _, each in titled])
    add_legend(figure)
    return figure


def _draw_ranking(axes: Axes, ranking: Ranking, palette: Palette) -> None:
    """Draw a row for each contender, and name it."""
    criterion, contenders = ranking.criterion, _shown(ranking)
    for y, series in enumerate(contenders):
        _draw_row(axes, y, series, criterion, palette.colour(series))
    if criterion.is_time:
        axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    names = [wrapped(ranking.group.starred_name(series), 32) for series in contenders]
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(contenders) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _draw_row(axes: Axes, y: int, series: Series, criterion: Criterion, colour: str) -> None:
    """Draw a series' median, a dot for each run with a value, and a mark for each other run."""
    values = criterion.values(series) * (criterion.metric.scale if criterion.metric else 1)
    if (median := values.median()) < math.inf and criterion.is_time:
        axes.barh(y, median, 0.72, color=colour, alpha=0.45, linewidth=0)
    elif median < math.inf:
        axes.vlines(median, y - 0.36, y + 0.36, color=colour, linewidth=1.5)
    # Each run has its own height within the row, so that equal values stay apart.
    heights = iter(y + np.linspace(-0.46, 0.46, len(series.runs) + 2)[1:-1])
    reached = values[values < math.inf]
    axes.plot(reached, list(islice(heights, len(reached))), "o", color=colour, mec="white", mew=0.4)
    missed, unfinished = len(values) - len(reached), len(series.runs) - len(series.finished)
    for count, marker, name in (
        (missed, "x", "missed the target"),
        (unfinished, "+", "did not finish"),
    ):
        if marks := list(islice(heights, count)):
            style: Style = {"transform": axes.get_yaxis_transform(), "mew": 0.9, "label": name}
            axes.plot([_ABSENT_AT] * count, marks, f"k{marker}", clip_on=False, **style)


def tuning(folders: list[Folder], palette: Palette) -> Plot:
    """Plot the validation loss against the tuned value, where one axis of numbers was tuned."""
    drawable = (folder for folder in folders if _is_drawable(folder.tunings))
    by_axis = group_by(drawable, lambda folder: folder.tunings[0].axes[0])

    def adjust(axes: Axes, values: list[float]) -> None:
        if axes.dataLim.y1 > 5 * axes.dataLim.y0 > 0:
            log_scale(axes.yaxis)
        if values[0] > 0:
            ticks_at(axes, values)

    pages = []
    for axis, alike in by_axis.items():
        panels = [panel for folder in alike for panel in _tuning_panels(folder, palette)]
        pages += line_pages(panels, Chart(axis, adjust, "did not finish"))
    return Plot(
        "tuning",
        "Validation loss over the grid",
        "A ring marks the chosen value. A line is the median of seeds and repeats, and a whisker "
        "their range. Runs that diverged or failed are hollow marks above the panel, with their "
        "count unless all did.",
        pages,
    )


def _is_drawable(tunings: list[Tuning]) -> bool:
    """Say whether there is exactly one tuned axis, and all its values are numbers."""
    values = [x.settings[axis] for each in tunings for x in each.candidates for axis in each.axes]
    return bool(tunings) and len(tunings[0].axes) == 1 and all(map(is_number, values))


def _tuning_panels(folder: Folder, palette: Palette) -> Iterator[Panel]:
    """Yield a panel for each group of the other plots, with a line for each tuned series in it."""
    groups = folder.study.groups if folder.study else folder.cells
    (axis,), shown = folder.tunings[0].axes, across_links(folder.tunings)
    hidden = [axis] + ["link"] * (len(shown) < len(folder.tunings))
    by_kept = {each.kept.key_without(): each for each in shown}
    lines: dict[str, list[Line]] = {}
    for group in groups:
        for series in group.series:
            if each := by_kept.get(series.key_without()):
                points = {x.settings[axis]: validation_losses(x) for x in each.candidates}
                ringed = [series.settings[axis]] * each.has_choice
                title = f"{folder.name} {group.label_without(*hidden)}".strip()
                line = Line(series.name, palette.style(series), points, ringed)
                lines.setdefault(title, []).append(line)
    return (Panel(title, "validation loss", alike) for title, alike in lines.items())
