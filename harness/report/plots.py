"""The report's figures, in colours that colour-blind readers can tell apart."""

import io
import math
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from harness.report.comparison import Cell, Comparison

MAX_CELLS = 36  # more would be too small to read

_OUR_COLOURS = ("#0072B2", "#009E73", "#CC79A7", "#56B4E9")
_TORCH_COLOUR = "#E69F00"
_WIDTH_IN = 9


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    png: bytes


def draw_plots(comparison: Comparison) -> list[Plot]:
    cells = comparison.cells[:MAX_CELLS]
    colours = _colours(cells)
    return [
        Plot(
            "epoch_time",
            "Epoch time",
            "The slowest rank's median epoch; shorter is better. Whiskers span the repeats.",
            _bars(cells, colours, "epoch_time_s", "seconds per epoch", "%.3g"),
        ),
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
            "The gradient payload that one rank hands in. A single worker exchanges nothing.",
            _bars(cells, colours, "allreduce_mb_per_epoch", "MB per epoch", "%.1f"),
        ),
    ]


class _Colour(NamedTuple):
    value: str
    meaning: str  # for the legend


def _colours(cells: list[Cell]) -> dict[str, _Colour]:
    """By the series' name. With more series than colours, a colour stands for a transport."""
    ours = {series.name: series for cell in cells for series in cell.ours}
    meanings = {name: name for name in ours}
    if len(ours) > len(_OUR_COLOURS):
        meanings = {k: f"impl transport={x.runs['transport'].iloc[0]}" for k, x in ours.items()}
    values = dict(zip(dict.fromkeys(meanings.values()), _OUR_COLOURS, strict=False))
    colours = {name: _Colour(values[meaning], meaning) for name, meaning in meanings.items()}
    return colours | {"torch": _Colour(_TORCH_COLOUR, "torch")}


def _bars(
    cells: list[Cell], colours: dict[str, _Colour], column: str, unit: str, form: str
) -> bytes:
    most = max(len(cell.series) for cell in cells)
    figure = Figure((_WIDTH_IN, 1.2 + len(cells) * (0.12 + 0.2 * most)), layout="constrained")
    axes, thickness = figure.subplots(), 0.8 / most
    longest, colours_repeat = 0.0, len(set(colours.values())) < len(colours)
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
    axes.set_yticks(range(len(cells)), [_title(cell, 44) for cell in cells], size=9)
    room = 1.7 if colours_repeat else 1.1  # for the text after the bars
    axes.set(xlabel=unit, xlim=(0, longest * room or 1), ylim=(len(cells) - 0.5, -0.5))
    return _finish(figure)


def _curves(
    cells: list[Cell], colours: dict[str, _Colour], column: str, unit: str, scale: float
) -> bytes:
    across = min(len(cells), 2 if len(cells) == 4 else 3)
    down = math.ceil(len(cells) / across)
    figure = Figure((_WIDTH_IN, 1.1 + 2 * down), layout="constrained")
    panels = list(figure.subplots(down, across, squeeze=False).flat)
    for axes, cell in zip(panels, cells, strict=False):
        for series in cell.series:
            curve = series.epochs.groupby("epoch")[column].median() * scale
            style: dict[str, Any] = {"marker": "o"}
            if series is cell.reference:
                style = {"marker": "x", "linestyle": "--"}
            colour = colours[series.name]
            axes.plot(curve, color=colour.value, label=colour.meaning, **style)
        stopped = {status for series in cell.series for status in series.runs["status"]} - {"ok"}
        axes.set_title("\n".join([_title(cell, 100 // across), *sorted(stopped)]), size=9)
        axes.set_xlim(0.8, cell.settings["epochs"] + 0.2)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
    for axes in panels[len(cells) :]:
        axes.remove()
    figure.supxlabel("epoch", size=10)
    figure.supylabel(unit, size=10)
    return _finish(figure)


def _title(cell: Cell, width: int) -> str:
    return textwrap.fill(cell.label + " *" * cell.oversubscribed, width)


def _finish(figure: Figure) -> bytes:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        handles, names = axes.get_legend_handles_labels()
        entries.update(zip(names, handles, strict=True))
    if entries:
        figure.legend(
            list(entries.values()),
            list(entries),
            loc="outside upper center",
            ncols=4 if max(map(len, entries)) < 24 else 2,
            frameon=False,
        )
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return png.getvalue()
