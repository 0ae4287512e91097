"""What the report's figures share, with colours that colour-blind readers can tell apart."""

import io
import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.report.comparison import Cell

WIDTH_IN = 9

_OUR_COLOURS = ("#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288", "#777777")
_TORCH_COLOUR = "#E69F00"
_MARKERS = "os^Dv<>P*X"


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    png: bytes


class Colour(NamedTuple):
    value: str
    meaning: str  # for the legend
    marker: str = "o"  # which tells the series of one colour apart


Colours = dict[str, Colour]  # by the series' name


def colours_for(cells: Sequence[Cell]) -> Colours:
    """With more series than colours, a colour stands for a strategy or a transport if it can."""
    ours = {series.name: series.runs.iloc[0] for cell in cells for series in cell.ours}
    meanings = {name: name for name in ours}
    for axis in ("transport", "strategy") if len(ours) > len(_OUR_COLOURS) else ():
        if len({run[axis] for run in ours.values()}) > 1:
            meanings = {name: f"impl {axis}={run[axis]}" for name, run in ours.items()}
    values = dict(zip(dict.fromkeys(meanings.values()), itertools.cycle(_OUR_COLOURS)))
    colours, uses = {}, Counter[str]()
    for name, meaning in meanings.items():
        value = values[meaning]
        colours[name] = Colour(value, meaning, _MARKERS[uses[value] % len(_MARKERS)])
        uses[value] += 1
    return colours | {"torch": Colour(_TORCH_COLOUR, "torch")}


def panels(count: int, x_label: str, y_label: str, height: float) -> tuple[Figure, list[Axes], int]:
    """Also gives how many characters fit in a line of a panel's title."""
    across = min(count, 2 if count == 4 else 3)
    down = math.ceil(count / across)
    figure = Figure((WIDTH_IN, 1.1 + height * down), layout="constrained")
    every = list(figure.subplots(down, across, squeeze=False).flat)
    for axes in every[count:]:
        axes.remove()
    for axes in every[:count]:
        axes.grid(alpha=0.25)
    figure.supxlabel(x_label, size=10)
    figure.supylabel(y_label, size=10)
    return figure, every[:count], 100 // across


def title(cell: Cell, width: int) -> str:
    return textwrap.fill(cell.label + " *" * cell.oversubscribed, width)


def finish(figure: Figure) -> bytes:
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
