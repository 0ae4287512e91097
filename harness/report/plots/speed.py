"""The plots of how long an epoch takes, and why."""

from collections.abc import Iterator

from matplotlib.axes import Axes

from harness.report.pairs import Cell, Pair
from harness.report.plots.bars import RANGES, Bar, Segment, bar_pages, median_bar
from harness.report.plots.drawing import Palette, Plot, star_note
from harness.report.plots.lines import Chart, Line, Panel, line_pages, remarks_on, ticks_at
from harness.report.series import Group, Series, group_by, series_by_name
from harness.report.table import number_text

_GREYS = "#BBBBBB", "#444444"  # Colours are kept for the series.


def speed_up(cells: list[Cell], palette: Palette) -> Plot:
    """Plot the speed-up of each of our series over torch as bars."""

    def mark_torch(axes: Axes) -> None:
        axes.axvline(1, color="black", linestyle="--", linewidth=0.8, label="as fast as torch")
        axes.set_xlim(right=max(axes.get_xlim()[1], 1.1))

    paired = [cell for cell in cells if cell.theirs]
    pairs = [(cell, pair) for cell in paired for pair in cell.pairs if pair.ours]
    bars = [_speed_up_bar(palette, cell, pair) for cell, pair in pairs]
    has_ratios = any(bar.segments for bar in bars)
    is_lossy = any(pair.is_unequal for _, pair in pairs)
    return Plot(
        "speed_up",
        "Speed-up over torch",
        "Torch's epoch time over impl's, for runs that were timed together; longer is better."
        + " A bar is against plain DDP over gloo, unless it names another reference."
        * any(pair.against for _, pair in pairs)
        + " A lossy strategy computes something else than torch's DDP." * is_lossy
        + f"{RANGES}{star_note(paired)}",
        bar_pages(bars, "times as fast as torch", mark_torch) if has_ratios else [],
    )


def _speed_up_bar(palette: Palette, cell: Cell, pair: Pair) -> Bar:
    """Make the bar of a pair's speed-up, with its transport, reference and failures as text."""
    ours, remarks = pair.first, ("lossy" * pair.is_unequal, pair.failures)
    unit = f"x{ours.transport_suffix}{pair.against}"
    return median_bar(palette, cell, ours, pair.speed_ups, ".2f", unit, remarks)


def epoch_times(groups: list[Group], palette: Palette) -> Iterator[Plot]:
    """Yield a plot of epoch times for each kind of clock, so that those never share an axis."""
    titles = {"real": "", "emulated": " on an emulated link", "simulated": " (simulated)"}
    for clock, title in titles.items():
        alike = [group for group in groups if group.clock == clock]
        bars = (
            median_bar(palette, group, x, x.values("epoch_time_s"), ".3f")
            for group in alike
            for x in group.series
        )
        yield Plot(
            "epoch_time" + f"_{clock}" * (clock != "real"),
            f"Epoch time{title}",
            f"The slowest rank's median epoch; shorter is better.{RANGES}{star_note(alike)}",
            bar_pages(bars, "simulated " * (clock == "simulated") + "seconds per epoch"),
        )


def scaling(cells: list[Cell], palette: Palette) -> Plot:
    """Plot the scaling efficiency against the number of workers, where that was swept."""

    def mark_ideal(axes: Axes, workers: list[float]) -> None:
        axes.axhline(100, color="black", linestyle=":", linewidth=1, label="ideal")
        axes.set_ylim(0, max(axes.get_ylim()[1], 110))
        ticks_at(axes, workers)

    ascending, panels = sorted(cells, key=lambda cell: cell.settings["workers"]), []
    for title, group in group_by(ascending, lambda cell: cell.label_without("workers")).items():
        lines = series_by_name(group)
        if max(map(len, lines.values())) > 1:
            efficiencies = [_efficiency(name, palette, alike) for name, alike in lines.items()]
            panels.append(Panel(title, "efficiency, %", efficiencies))
    rings = " A ringed point is oversubscribed." * any(cell.oversubscribed for cell in cells)
    return Plot(
        "scaling",
        "Scaling efficiency",
        "Each line's speed per worker, as a share of that with its own fewest workers, at the same "
        "global batch. At the ideal, twice the workers halve an epoch. It does not say which line "
        "is faster. A whisker spans seeds and repeats." + rings + remarks_on(panels),
        line_pages(panels, Chart("workers", mark_ideal)),
    )


def _efficiency(name: str, palette: Palette, by_workers: list[Series]) -> Line:
    """Make the line of speed per worker, in percent of that with the fewest workers.

    `by_workers` are series that differ only in their worker count. The line's remark says which
    counts have failures or no point.
    """
    finished = {x.settings["workers"]: x for x in by_workers if not x.finished.empty}
    fewest = min(finished, default=0)
    points = {n: x.speed_ups(finished[fewest]) * 100 * fewest / n for n, x in finished.items()}
    points = {n: ys for n, ys in points.items() if not ys.empty}
    gaps = [
        f"{x.failures or 'timed apart'} at {x.settings['workers']}"
        for x in by_workers
        if x.failures or x.settings["workers"] not in points
    ]
    ringed = [n for n, series in finished.items() if series.oversubscribed]
    style = palette.style(by_workers[0])
    return Line(name, style, points if len(points) > 1 else {}, ringed, ", ".join(gaps))


def time_split(groups: list[Group]) -> Plot:
    """Plot the percentages of compute and communication in an epoch of each of our series."""
    bars = [_split_bar(group, ours) for group in groups for ours in group.ours]
    pages = bar_pages(bars, "% of an epoch", lambda axes: axes.set_xticks(range(0, 101, 25)))
    return Plot(
        "time_split",
        "Where an epoch's time goes",
        "Seconds of compute + communication in impl. They are means over ranks and epochs, so "
        "their sum can differ from the epoch time, a median. Waiting for a slower rank counts as "
        "communication."
        + " Torch communicates on other threads during backward, so its time is not divided."
        * any(series.is_torch for group in groups for series in group.series)
        + star_note(groups),
        pages if any(bar.segments for bar in bars) else [],
    )


def _split_bar(group: Group, ours: Series) -> Bar:
    """Make a bar of compute and communication that add up to 100, with their seconds as text."""
    name, compute = group.starred_name(ours), ours.values("compute_s").median()
    communication = ours.values("communication_s").median()
    if not (total := compute + communication) > 0:
        return Bar(group.title, name, ours.failures or "not measured")
    segments = [
        Segment(100 * compute / total, _GREYS[0], "compute"),
        Segment(100 * communication / total, _GREYS[1], "communication"),
    ]
    unit = "simulated s" if ours.is_simulated else "s"
    seconds = f"{number_text(compute, '.3f')} + {number_text(communication, '.3f')} {unit}"
    return Bar(group.title, name, ", ".join(filter(None, (seconds, ours.failures))), segments)
