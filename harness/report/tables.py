"""The tables of each series' measurements and costs, beside torch's, and of the lines of code."""

from collections.abc import Callable, Iterator
from itertools import zip_longest

from harness.report.comparison import Comparison, Folder
from harness.report.metrics import Metric
from harness.report.notes import notes_on, on_paced_times
from harness.report.pairs import Cell, Pair
from harness.report.series import Series, all_series
from harness.report.shares import shares_in
from harness.report.table import MISSING, Table, median_text, ratio_text, setting_text

Formats = dict[str, Callable[[Series], str]]  # how to format each column, by its heading


def _median(column: str, form: str) -> Callable[[Series], str]:
    """Return a function that formats the median of this column for a series."""
    return lambda series: median_text(series.values(column), form)


def _final(metric: Metric) -> Callable[[Series], str]:
    """Return a function that formats a metric's final values for a series."""
    return lambda series: metric.text(series.values(metric.column))


_MAIN: Formats = {
    "epoch s": _median("epoch_time_s", ".3f"),
    "allReduce MB": _median("allreduce_mb_per_epoch", ".1f"),
    "peak MB": _median("peak_rss_mb", ".0f"),
}
_SENT: Formats = {"sent MB": _median("sent_mb_per_epoch", ".1f")}
_TARGET: Formats = {
    "epochs to target": lambda series: median_text(series.to_target("epoch").round(2), "g"),
    "s to target": lambda series: median_text(series.seconds_to_target, ".2f"),
}
_COSTS: Formats = {
    "total s": _median("total_time_s", ".2f"),
    "start-up s": _median("startup_s", ".1f"),
    "CPU %": _median("cpu_percent", ".0f"),
}


def comparison_table(comparison: Comparison) -> Table:
    """Build the table of speed-up, parity, the headline metric, epoch time, traffic and memory.

    With one framework there is no speed-up and no parity, so those columns give way to `runs`.
    """
    scores = {metric.heading: _final(metric) for metric in comparison.metrics}
    figures = _MAIN | (_SENT if comparison.has_sent_bytes else {})
    if comparison.runs["staleness"].notna().any():
        figures["staleness"] = _median("staleness", ".1f")
    verdicts, keys, rows = _verdicts(comparison), _key_headings(comparison), []
    for cell, pair in comparison.pairs:
        row = [*_keys(comparison, cell, pair), *(text(cell, pair) for text in verdicts.values())]
        for score in _paired(comparison, pair, scores):
            row.append(score + "^" * (cell.depends_on_workers and score != MISSING))
        rows.append([*row, *_paired(comparison, pair, figures)])
    rival = min(folder.rival for folder in comparison.folders)
    title = f"Against {rival}" if comparison.has_both else "Measurements"
    headings = [*keys, *verdicts, *scores, *figures]
    return Table(title, headings, len(keys), rows, list(notes_on(comparison)))


def shares_table(comparison: Comparison) -> Table | None:
    """Build the table that splits each speed-up in two, or return None if none can be split."""
    keys, rows = _key_headings(comparison), []
    for share in shares_in(comparison.cells):
        cell, pair = share.cell, Pair(share.ours, share.over_gloo)
        ratios = map(ratio_text, (share.engine, share.transport))
        times = map(_MAIN["epoch s"], (share.ours, share.over_ours, share.over_gloo))
        names = [*_keys(comparison, cell, pair), share.over_gloo.means]
        sent = _paired(comparison, Pair(share.ours, share.over_ours), _SENT)
        rows.append([*names, _speed_up(cell, pair), *ratios, " / ".join(times), *sent])
    headings = [*keys, "reference", "speed-up", "by engine", "by transport", "epoch s", *_SENT]
    notes = [
        "Times are impl / torch over rankwise / torch over gloo. The engine's share compares the "
        "first two, which use the same transport, and the transport's share the last two. The "
        "shares multiply to the speed-up, though their medians need not. Bytes are impl / torch "
        "over rankwise."
    ]
    return Table("Engine and transport", headings, len(keys), rows, notes) if rows else None


def cost_table(comparison: Comparison) -> Table:
    """Build the table of total time, start-up and CPU use, and the time to any target."""
    has_target = any(series.target for series in all_series(comparison.cells))
    formats = (_TARGET if has_target else {}) | _COSTS
    if any(cell.is_simulated for cell in comparison.cells):
        formats["wall s"] = _median("wall_time_s", ".1f")
    rows = [
        [*_keys(comparison, cell, pair), _status(cell, pair), *_paired(comparison, pair, formats)]
        for cell, pair in comparison.pairs
    ]
    notes = ["Pairs are impl / torch."] * comparison.has_both
    notes += on_paced_times(all_series(comparison.cells))
    if "wall s" in formats:
        notes.append("Wall s is always real time.")
    if has_target:
        notes.append("The time to the target is that of training, without evaluation.")
        notes.append("A run that missed the target counts in a median as the slowest.")
    if any(cell.oversubscribed for cell in comparison.cells):
        notes.append("* Oversubscribed.")
    keys, title = _key_headings(comparison), "Time to target and cost" if has_target else "Cost"
    return Table(title, [*keys, "runs", *formats], len(keys), rows, notes)


def code_table(folder: Folder, is_named: bool) -> Table:
    """Build the table of both sides' lines of code. `is_named` puts the folder in its title."""
    counts = folder.results.manifest.lines_of_code
    sides = [
        [(name, f"{lines:,}") for name, lines in ({"(all)": sum(x.values())} | x).items()]
        for x in (counts.get("impl", {}), counts.get("torch", {}))
    ]
    rows = [[*ours, *theirs] for ours, theirs in zip_longest(*sides, fillvalue=("", ""))]
    note = (
        "impl is a whole framework. The reference is only the program on top of torch, whose own "
        "lines are not counted."
    )
    headings = ["in impl", "our lines", "in reference_torch", "its lines"]
    return Table("Lines of code" + f" in {folder.name}" * is_named, headings, 0, rows, [note])


def _key_headings(comparison: Comparison) -> list[str]:
    """Return the headings of the columns that identify a row."""
    return [*comparison.axes, "transport", *comparison.our_axes]


def _keys(comparison: Comparison, cell: Cell, pair: Pair) -> list[str]:
    """Return the texts that identify a pair's row."""
    first = pair.first
    transport = setting_text(first.distinct_text("transport_used"))
    is_swept = len({each.first.settings["transport"] for each in cell.pairs} - {None}) > 1
    if is_swept and (asked := first.settings["transport"]) not in (transport, None):
        transport += f" ({asked})"
    keys = [setting_text(cell.settings[axis]) for axis in comparison.axes]
    return [*keys, transport, *(_our_setting(first, axis) for axis in comparison.our_axes)]


def _verdicts(comparison: Comparison) -> dict[str, Callable[[Cell, Pair], str]]:
    """Return how to format the columns that come before the measurements, by their headings.

    The reference is named unless it is torch's usual DDP for a sweep of nothing else.
    """
    if not comparison.has_both:
        return {"runs": _status}
    columns: dict[str, Callable[[Cell, Pair], str]] = {}
    if comparison.has_strategies or any(pair.against for _, pair in comparison.pairs):
        columns["reference"] = lambda _, pair: pair.theirs.means if pair.theirs else MISSING
    columns["speed-up"] = _speed_up
    if any(cell.against_plain(pair).theirs for cell, pair in comparison.pairs):
        columns["over plain DDP"] = lambda cell, pair: ratio_text(
            cell.against_plain(pair).speed_ups
        )
    return columns | {"parity": lambda _, pair: pair.parity}


def _our_setting(series: Series, name: str) -> str:
    """Format a setting of a row's series. The algorithm `auto` shows as "<those used> (auto)"."""
    text = setting_text(series.settings[name])
    if (name, text) == ("algorithm", "auto") and (used := series.distinct_text("algorithm_used")):
        return f"{used} (auto)"
    return text


def _paired(comparison: Comparison, pair: Pair, formats: Formats) -> Iterator[str]:
    """Yield each column's text as "ours / torch's", or alone if there is only one framework."""
    sides = [{"impl": pair.ours, "torch": pair.theirs}[name] for name in comparison.frameworks]
    for text_of in formats.values():
        texts = [text_of(side) if side else MISSING for side in sides]
        yield MISSING if set(texts) == {MISSING} else " / ".join(texts)


def _status(cell: Cell, pair: Pair) -> str:
    """Name a row's unfinished runs or say "ok", with a star if it is oversubscribed."""
    return (pair.failures or "ok") + "*" * cell.oversubscribed


def _speed_up(cell: Cell, pair: Pair) -> str:
    """Format a row's speed-up and failures, or a dash, with a star if it is oversubscribed."""
    ratio = "" if pair.speed_ups.empty else ratio_text(pair.speed_ups)
    return (", ".join(filter(None, (ratio, pair.failures))) or MISSING) + "*" * cell.oversubscribed
