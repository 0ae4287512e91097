"""The figures that compare strategies. Each is drawn only if the sweep has what it shows."""

import json
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from harness.labels import label
from harness.report.comparison import Cell, Comparison, Series
from harness.report.drawing import WIDTH_IN, Colours, Plot, finish, panels, title
from harness.run_folder import RunFolder
from impl.distributed import Timeline

_MOST_TIMELINES = 12


def strategy_plots(
    comparison: Comparison, cells: Sequence[Cell], colours: Colours, folder: Path
) -> Iterator[Plot]:
    # A link changes times alone, so one cell stands for all that differ only in theirs.
    alike: defaultdict[str, list[Cell]] = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.is_emulated):
        if cell.ours:
            name = label(cell.settings, [axis for axis in comparison.axes if axis != "link"])
            alike[name + " *" * cell.oversubscribed].append(cell)
    firsts = {name: each[0] for name, each in alike.items()}
    if comparison.has_strategies:
        sending = {k: x for k, x in firsts.items() if any(map(_sends, x.ours))}
        if sending:
            yield Plot(
                "accuracy_by_traffic",
                "Accuracy against MB sent",
                "A point for each epoch. The bytes are those that all ranks moved in training, "
                "so an epoch that ended before any were sent has none. Curves that agree "
                "lie on top of each other.",
                _accuracy_by_traffic(sending, colours),
            )
        rows = [(k, x) for k, cell in firsts.items() for x in cell.series if _peaks(x)]
        if rows:
            yield Plot(
                "memory",
                "Memory per rank",
                "Each rank's peak resident size, with its libraries, the data and checkpoints. "
                "Workers are reused, so a few per cent can be left over from earlier runs.",
                _memory(rows, colours),
            )
    if groups := dict(_by_bandwidth(alike)):
        yield Plot(
            "time_to_target",
            "Time to target against bandwidth (emulated)",
            "Training until the end of the first epoch that reached the target accuracy. "
            "Evaluation is left out, since some strategies send it over the link too. "
            "Only the link is emulated: the compute is this machine's.",
            _time_by_bandwidth(groups, colours),
        )
    if timelines := dict(_timelines(cells, folder)):
        more = len(timelines) > _MOST_TIMELINES
        yield Plot(
            "timeline",
            "Timelines",
            f"The first {_MOST_TIMELINES} of {len(timelines)}. "
            * more
            + "Steps outside the clock, each panel on its own scale. A run's timeline.json opens "
            "in Perfetto or chrome://tracing.",
            _lanes(list(timelines.items())[:_MOST_TIMELINES]),
        )


def _accuracy_by_traffic(cells: dict[str, Cell], colours: Colours) -> bytes:
    figure, every, width = panels(len(cells), "MB sent", "test accuracy, %", 3)
    for axes, (name, cell) in zip(every, cells.items(), strict=True):
        for series in filter(_sends, cell.ours):
            sent, accuracy = series.curve("sent_mb").cumsum(), series.curve("test_accuracy") * 100
            _line(axes, sent[sent > 0], accuracy[sent > 0], series.name, colours)
        axes.set_xscale("log")
        _in_plain_numbers(axes.xaxis)
        axes.set_title(textwrap.fill(name, width), size=9)
    return finish(figure)


def _by_bandwidth(alike: dict[str, list[Cell]]) -> Iterator[tuple[str, list[Cell]]]:
    """The cells of each panel. Latencies get one each if a bandwidth has several."""
    for name, cells in alike.items():
        links: list[tuple[Any, ...]] = [
            (*cell.ours[0].runs[["link.mbit_per_s", "link.latency_ms"]].iloc[0], cell)
            for cell in cells
            if cell.is_emulated and cell.settings["target_accuracy"]
        ]
        links.sort(key=lambda link: link[:2])
        groups = [links] if links else []
        if len({link[0] for link in links}) < len(links):
            groups = [[x for x in links if x[1] == each] for each in sorted({x[1] for x in links})]
        for group in groups:
            latencies = ", ".join(dict.fromkeys(f"{link[1]:g}" for link in group))
            yield f"{name} latency {latencies} ms".strip(), [link[2] for link in group]


def _time_by_bandwidth(groups: dict[str, list[Cell]], colours: Colours) -> bytes:
    figure, every, width = panels(len(groups), "emulated bandwidth, Mbit/s", "seconds", 3)
    for axes, (name, cells) in zip(every, groups.items(), strict=True):
        times: defaultdict[str, dict[float, float]] = defaultdict(dict)
        absent: dict[str, None] = {}
        for series in (each for cell in cells for each in cell.ours):
            bandwidth, seconds = series.runs["link.mbit_per_s"].iloc[0], _to_target(series)
            times[series.name][bandwidth] = seconds
            if math.isnan(seconds):
                why = "did not finish" if series.finished.empty else "missed the target"
                absent[f"{series.name} {why}"] = None
        for series_name, points in times.items():
            _line(axes, list(points), list(points.values()), series_name, colours)
        if any(not math.isnan(x) for points in times.values() for x in points.values()):
            axes.set(xscale="log", yscale="log")
            _in_plain_numbers(axes.yaxis)
        else:
            axes.set_yticks([])
        ticks = sorted({bandwidth for points in times.values() for bandwidth in points})
        axes.set_xticks(ticks, [f"{each:g}" for each in ticks])
        axes.set_xticks([], minor=True)
        axes.set_title("\n".join(textwrap.fill(line, width) for line in (name, *absent)), size=9)
    return finish(figure)


def _to_target(series: Series) -> float:
    """The median of the repeats' training times. NaN if the target was missed."""
    last = series.epochs["run_id"].map(series.finished.set_index("run_id")["epochs_to_target"])
    needed = series.epochs[series.epochs["epoch"] <= last]
    return float(needed.groupby("run_id")["epoch_time_s"].sum().median())


def _memory(rows: list[tuple[str, Series]], colours: Colours) -> bytes:
    heights = [len(_peaks(series)) + 1 for _, series in rows]
    figure = Figure((WIDTH_IN, 0.9 + 0.14 * sum(heights)), layout="constrained")
    axes, middles, top = figure.subplots(), [], 0
    for (_, series), height in zip(rows, heights, strict=True):
        peaks = _peaks(series)
        bars = axes.barh(range(top, top + len(peaks)), peaks, color=colours[series.name].value)
        axes.bar_label(bars, [f"rank {n}: {x:.0f}" for n, x in enumerate(peaks)], padding=3, size=7)
        middles.append(top + height / 2 - 1)
        top += height
    names = [textwrap.fill(f"{series.name} {name}", 48) for name, series in rows]
    axes.set_yticks(middles, names, size=8)
    axes.margins(x=0.12)
    axes.set(xlabel="MB", ylim=(top - 1, -1))
    return finish(figure)


def _line(axes: Axes, x: Any, y: Any, name: str, colours: Colours) -> None:
    axes.plot(x, y, color=colours[name].value, marker=colours[name].marker, label=name)


def _timelines(cells: Sequence[Cell], folder: Path) -> Iterator[tuple[str, Timeline]]:
    for cell in sorted(cells, key=lambda cell: cell.is_emulated):
        for series in cell.ours:
            for run_id in series.finished["run_id"][:1]:
                if timeline := RunFolder.of(folder, run_id).read_timeline():
                    yield f"{series.name} {title(cell, 200)}", timeline


def _lanes(timelines: list[tuple[str, Timeline]]) -> bytes:
    heights = [len({span.rank for span in each.spans}) for _, each in timelines]
    size = 0.8 + 0.6 * len(heights) + 0.2 * sum(heights)
    figure = Figure((WIDTH_IN, size), layout="constrained")
    every = figure.subplots(len(heights), squeeze=False, height_ratios=heights).flat
    for axes, (name, timeline) in zip(every, timelines, strict=True):
        timeline.draw(axes)
        axes.set_title(textwrap.fill(name, 110), size=9)
        axes.set_xlabel("")
        axes.tick_params(labelsize=8)
    figure.supxlabel("milliseconds", size=10)
    return finish(figure)


def _sends(series: Series) -> bool:
    return series.median("sent_mb_per_epoch") > 0


def _peaks(series: Series) -> list[float]:
    """By rank, the highest of the repeats."""
    by_repeat = map(json.loads, series.finished["peak_rss_mb_by_rank"].dropna())
    return [max(each) for each in zip(*by_repeat, strict=True)]


def _in_plain_numbers(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    subs = (1,) if high > 100 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 4, 6, 8)
    axis.set_major_locator(LogLocator(subs=subs) if high > 2 * low else MaxNLocator(5))
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(NullFormatter())
