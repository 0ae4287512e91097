"""Draws and saves the figure of a `Monitor`: the loss, the metrics and the speed, by epoch."""

import functools
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from impl.files import write_atomically
from impl.serialization.container import File

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]

_BLUE, _ORANGE = "#0072b2", "#d55e00"  # Colour-blind readers can tell these apart.
_INTERVAL_STYLE = {"color": _BLUE, "alpha": 0.3, "linewidth": 1, "label": "training, by interval"}
_TRAIN_STYLE = {"color": _BLUE, "marker": ".", "label": "training"}
_VALIDATION_STYLE = {"color": _ORANGE, "marker": ".", "label": "validation"}
_SPEEDS = {"samples_per_s": "samples per second", "communication_share": "share of communication"}


def new_figure() -> "Figure":
    """Return an empty figure that pyplot does not manage, since pyplot keeps its figures alive."""
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    # A notebook can show figures only once pyplot has made one. Until then it uses this method.
    figure._repr_png_ = functools.partial(render, figure)  # type: ignore[attr-defined]
    return figure


def draw(figure: "Figure", epochs: Rows, samples: Rows) -> "Figure":
    """Redraw `figure` from a monitor's rows, and return it.

    It has a panel for the loss, for each metric, for the speed and for the time spent
    communicating. Real and virtual times never share an axis, so the last two panels have only the
    rows with the kind of time that the latest row has.
    """
    columns = dict.fromkeys(["train_loss", *(k for row in (*epochs, *samples[-1:]) for k in row)])
    panels = {x: x.removeprefix("train_") for x in columns if x.startswith("train_")} | _SPEEDS
    if is_simulated := any("simulated" in row for row in (samples or epochs)[-1:]):
        panels |= {column: f"{title}, simulated" for column, title in _SPEEDS.items()}
    rows = math.ceil(len(panels) / 2)
    figure.clear()
    figure.set_size_inches(9, 2.8 * rows)
    for position, (column, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 2, position, xlabel="epoch")
        axes.set_ylabel(title, parse_math=False)
        for series, style in ((samples, _INTERVAL_STYLE), (epochs, _TRAIN_STYLE)):
            alike = [row for row in series if ("simulated" in row) == is_simulated]
            _plot_column(axes, alike if column in _SPEEDS else series, column, **style)
        if column in _SPEEDS:
            axes.set_ylim(0, 1 if column == "communication_share" else None)
        else:
            _plot_column(axes, epochs, f"validation_{title}", **_VALIDATION_STYLE)
        axes.grid(alpha=0.3)
    if epochs:
        figure.axes[0].legend(frameon=False)
    return figure


def render(figure: "Figure", file_format: str = "png") -> bytes:
    """Return the figure as the bytes of an image file."""
    content = io.BytesIO()
    figure.savefig(content, format=file_format)
    return content.getvalue()


def save(figure: "Figure", path: File) -> None:
    """Write the figure in the format that the path's suffix names, or as PNG if it has none.

    The write is atomic, since a viewer may be watching the file.
    """
    write_atomically(Path(path), render(figure, Path(path).suffix[1:] or "png"))


def _plot_column(axes: "Axes", rows: Rows, column: str, **style: Any) -> None:
    """Plot one column against the epoch, for the rows that have that column."""
    if points := [(row["epoch"], row[column]) for row in rows if column in row]:
        axes.plot(*zip(*points, strict=True), **style)
