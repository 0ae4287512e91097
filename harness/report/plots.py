"""The report's figures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from harness.report.comparison import Cell, Comparison
from harness.report.drawing import WIDTH_IN, Colours, Plot, colours_for, finish, panels, title
from harness.report.strategies import strategy_plots

MAX_CELLS = 36  # more would be too small to read


def drawn_cells(comparison: Comparison) -> list[Cell]:
    return [cell for cell in comparison.cells if not all(x.is_skipped for x in cell.series)]


def draw_plots(comparison: Comparison, folder: Path) -> list[Plot]:
    if not (shown := drawn_cells(comparison)[:MAX_CELLS]):
        return []
    colours = colours_for(shown)
    cells = _without_twins(shown)
    return [
        *_epoch_times(shown, colours),
        *strategy_plots(comparison, shown, colours, folder),
        Plot(
            "accuracy",
            "Accuracy",
            "On the test images, after each epoch. Curves that agree lie on top of each other.",
            _curves(cells, colours, "test_accuracy", "test accuracy, %", 100),
        ),
        Plot(
            "loss",
            "Loss",
            "The mean cross-entropy over each epoch's training samples.",
            _curves(cells, colours, "train_loss", "training loss", 1),
        ),
        Plot(
            "allreduce",
            "allReduce traffic",
            "What one rank hands to all-reduces. A single worker exchanges nothing."
            + " Other calls are left out, so compare strategies by MB sent."
            * comparison.has_strategies,
            _bars(cells, colours, "allreduce_mb_per_epoch", "MB per epoch", "%.1f"),
        ),
    ]


def _without_twins(cells: list[Cell]) -> list[Cell]:
    """A link changes only times, so an emulated cell is left out if there is one without it."""
    real = [cell.settings for cell in cells if cell.ours and not cell.is_emulated]
    return [x for x in cells if not (x.is_emulated and x.settings | {"link": "none"} in real)]


def _epoch_times(cells: list[Cell], colours: Colours) -> Iterator[Plot]:
    """Emulated times never share an axis with real ones."""
    for is_emulated in (False, True):
        if alike := [cell for cell in cells if cell.is_emulated == is_emulated]:
            yield Plot(
                "epoch_time" + "_emulated" * is_emulated,
                "Epoch time" + " on an emulated link" * is_emulated,
                "The slowest rank's median epoch; shorter is better. Whiskers span the repeats.",
                _bars(alike, colours, "epoch_time_s", "seconds per epoch", "%.3g"),
            )


def _bars(cells: list[Cell], colours: Colours, column: str, unit: str, form: str) -> bytes:
    most = max(len(cell.series) for cell in cells)
    figure = Figure((WIDTH_IN, 1.2 + len(cells) * (0.12 + 0.2 * most)), layout="constrained")
    axes, thickness = figure.subplots(), 0.8 / most
    longest, colours_repeat = 0.0, len({each.value for each in colours.values()}) < len(colours)
    for row, cell in enumerate(cells):
        for place, series in enumerate(cell.series):
            y = row + (place - (len(cell.series) - 1) / 2) * thickness
            values, middle = series.finished[column], series.median(column)
            if values.empty:
                text, end = f"{series.name}: {series.runs['status'].iloc[0]}", 0
            else:
                text, end = form % middle, values.max()
                longest = max(longest, end)
                colour = colours[series.name]
                text += f"  {series.name}" * colours_repeat
                axes.barh(y, middle, thickness, color=colour.value, label=colour.meaning)
                if values.min() < end:
                    axes.hlines(y, values.min(), end, color="black", linewidth=1)
            axes.annotate(text, (end, y), (4, 0), textcoords="offset points", va="center", size=8)
    axes.set_yticks(range(len(cells)), [title(cell, 44) for cell in cells], size=9)
    room = 1.7 if colours_repeat else 1.1  # for the text after the bars
    axes.set(xlabel=unit, xlim=(0, longest * room or 1), ylim=(len(cells) - 0.5, -0.5))
    return finish(figure)


def _curves(cells: list[Cell], colours: Colours, column: str, unit: str, scale: float) -> bytes:
    figure, every, width = panels(len(cells), "epoch", unit, 2)
    for axes, cell in zip(every, cells, strict=True):
        for series in cell.series:
            curve = series.curve(column) * scale
            style: dict[str, Any] = {"marker": colours[series.name].marker}
            if series is cell.reference:
                style = {"marker": "x", "linestyle": "--"}
            colour = colours[series.name]
            axes.plot(curve, color=colour.value, label=colour.meaning, **style)
        stopped = {status for series in cell.series for status in series.runs["status"]} - {"ok"}
        axes.set_title("\n".join([title(cell, width), *sorted(stopped)]), size=9)
        axes.set_xlim(0.8, cell.settings["epochs"] + 0.2)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return finish(figure)
