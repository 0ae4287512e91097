"""The title and the sentences that open a report: the answer, and whether to trust it."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from harness.experiment.labels import counted, label, listed, varying
from harness.experiment.settings import THEIRS_ONLY
from harness.parity import checking
from harness.report.against_torch import speed_against_torch
from harness.report.comparison import Comparison, Folder
from harness.report.fastest import scalings
from harness.report.metrics import Metric
from harness.report.notes import on_the_engine
from harness.report.pairs import Cell
from harness.report.sentence import Sentence, all_of
from harness.report.series import Series, all_series, group_by, pooled_parity
from harness.report.study.scaling import limits_of_scaling
from harness.report.study.sentences import choices, winners
from harness.report.table import factor_text, number_text

_NAMED_SLOWDOWNS = 3  # A sentence names this many settings in which more workers were slower.


class Summary(NamedTuple):
    """The opening statements about one results folder."""

    title: str  # empty if there is one folder
    sentences: list[Sentence]  # the main one first


def title_of(comparison: Comparison) -> str:
    """Return the report's title: the names of the sweeps, and what they are about."""
    names = ", ".join(folder.name or folder.results.manifest.name for folder in comparison.folders)
    return f"{names}: {' / '.join(dict.fromkeys(map(_topic, comparison.folders)))}"


def _topic(folder: Folder) -> str:
    """Say what a folder is about: its study's question, the two frameworks, or what was trained."""
    if folder.study:
        return folder.study.question
    if folder.has_both:
        return f"rankwise against {folder.rival}"
    cells = folder.results.manifest.settings
    return listed(dict.fromkeys(f"{cell['model']} on {cell['dataset']}" for cell in cells))


def summaries_of(comparison: Comparison) -> list[Summary]:
    """Return a summary for each results folder of the comparison."""
    return [Summary(_title(x), list(_sentences(x))) for x in comparison.folders]


def _title(folder: Folder) -> str:
    """Return the heading of a folder's summary, which is empty if there is only one folder."""
    differences = f" ({folder.differences})" * bool(folder.differences)
    return folder.name and f"In {folder.name}{differences}"


def _sentences(folder: Folder) -> Iterator[Sentence]:
    """Yield a folder's summary: its answer first, and then speed, parity and unfinished runs."""
    cells, scores = folder.cells, list(_final_scores(folder))
    verdicts = list(winners(folder.study)) if folder.study else []
    against_torch = list(speed_against_torch(folder)) if folder.has_both else []
    answer = verdicts or against_torch or scores
    yield from limits_of_scaling(folder.scalings)
    yield from answer
    yield from map(Sentence, on_the_engine(all_series(cells)))
    yield from choices(folder.tunings)
    if verdicts:
        yield from against_torch
    elif all(pair.speed_ups.empty for cell in cells for pair in cell.pairs):
        yield from _epoch_time_range("An", [cell for cell in cells if cell.clock == "real"])
    yield from _slower_with_more_workers(cells)
    judged = [x for x in all_series(folder.grid) if x.has_own_parity and not x.finished.empty]
    yield from _parity(judged)
    if answer is against_torch:
        yield from scores
    if not verdicts:
        yield from _on_the_slowest_link([x for x in cells if x.is_emulated])
        yield from _epoch_time_range("In simulated time, an", [x for x in cells if x.is_simulated])
    yield from _unfinished(folder)


def _slower_with_more_workers(cells: list[Cell]) -> Iterator[Sentence]:
    """Yield a sentence for each framework in which several workers were slower than one."""
    by_framework = group_by(scalings(cells), lambda scaling: scaling.series.settings["framework"])
    for framework, compared in sorted(by_framework.items()):
        slower = sorted((x for x in compared if round(x.speed_up, 2) < 1), key=lambda x: x.speed_up)
        if not slower:
            continue
        own = [x.settings for x in all_series(cells) if x.settings["framework"] == framework]
        named = [
            f"{factor_text(speed_up)} as fast with {label(series.settings, varying(own))}"
            + " (oversubscribed)" * series.oversubscribed
            for series, speed_up in slower[:_NAMED_SLOWDOWNS]
        ]
        count = f"{len(slower)} of {counted(len(compared), 'setting')}"
        worst = f" The {len(named)} worst were" if len(named) < len(slower) else " They were"
        yield Sentence(
            f"In {framework}, more workers were slower than one in {count}.{worst} "
            f"{', '.join(named)}."
        )


def _epoch_time_range(opening: str, cells: list[Cell]) -> Iterator[Sentence]:
    """Yield a sentence on the fastest and the slowest series of the cells, if any finished.

    The sentence starts with `opening`, and goes on with "epoch took".
    """
    times = sorted(
        (x.values("epoch_time_s").median(), cell.name_of(x) + " *" * x.oversubscribed)
        for cell in cells
        for x in cell.series
        if not x.finished.empty
    )
    texts = [f"{number_text(seconds, '.3f')} s ({name})" for seconds, name in times]
    if len(texts) == 1:
        yield Sentence(f"{opening} epoch took {texts[0]}.")
    elif texts:
        yield Sentence(f"{opening} epoch took from {texts[0]} to {texts[-1]}.")


def _on_the_slowest_link(emulated: list[Cell]) -> Iterator[Sentence]:
    """Yield a sentence on the epoch times over the slowest emulated link, if there is one."""
    if emulated:
        link = min(emulated, key=lambda cell: (cell.bandwidth, -cell.latency)).settings["link"]
        slowest = [cell for cell in emulated if cell.settings["link"] == link]
        yield from _epoch_time_range("On the slowest link, an", slowest)


def _parity(judged: list[Series]) -> Iterator[Sentence]:
    """Yield a sentence on how many parity checks passed, and on their worst error.

    Series that differ only in link, compute or timeline had one check between them, which is
    counted once. So had all those of one strategy of torch, and simulated ones of any size.
    """

    def check_of(series: Series) -> object:
        of_torch = (*THEIRS_ONLY, "transport", "algorithm") * series.is_torch
        size = ["workers"] * series.is_simulated
        return series.key_without("link", "compute", "timeline", *of_torch, *size)

    checks = group_by(judged, check_of)
    counts = Counter(pooled_parity(x.parity for x in group) for group in checks.values())
    if not (checked := counts["pass"] + counts["fail"]):
        if judged:
            yield Sentence("Parity with torch was not checked.")
        return
    worst = pd.concat(series.runs["parity_error"] for series in judged).max()
    if counts["fail"]:
        text = f"Parity failed in {counts['fail']} of the {counted(checked, 'setting')} checked."
    else:
        text = f"Parity held in {all_of(checked, 'setting')} checked."
    if not math.isnan(worst):
        text += f" The worst error was {worst:.1e}, and the limit is {checking.LIMIT:.0e}."
    if any(series.is_simulated and series.parity != "unchecked" for series in judged):
        text += f" Simulated runs were {checking.ON_FEW}."
    text += f" Left unchecked: {counts['unchecked']}." * bool(counts["unchecked"])
    yield Sentence(text, bool(counts["fail"]))


def _final_scores(folder: Folder) -> Iterator[Sentence]:
    """Yield a sentence on each headline metric's final values, and on who met the target."""
    finished = [x for x in dict.fromkeys(all_series(folder.cells)) if x.metric]
    for metric, alike in group_by(finished, lambda series: series.metric).items():
        assert metric
        sides = sorted(group_by(alike, lambda series: series.settings["framework"]).items())
        spans = [_span(metric, side) + f" with {name}" * folder.has_both for name, side in sides]
        text = f"T{metric.phrase[1:]} ended at {', and '.join(spans)}."
        if aiming := [series.finished["steps_to_target"] for series in alike if series.target]:
            steps = pd.concat(aiming)
            text += f" {steps.count()} of {counted(len(steps), 'finished run')} reached the target."
        yield Sentence(text)


def _span(metric: Metric, series: list[Series]) -> str:
    """Describe the least and the greatest final value of a metric, as in "95.00% to 97.12%"."""
    values = pd.concat(each.values(metric.column) for each in series).sort_values()
    ends = (metric.text(end, with_unit=True) for end in (values.head(1), values.tail(1)))
    return " to ".join(dict.fromkeys(ends))


def _unfinished(folder: Folder) -> Iterator[Sentence]:
    """Yield sentences on the runs whose status is not ok, and on planned runs without a row."""
    runs, planned = folder.results.runs, len(folder.results.manifest.runs)
    counts = Counter(status for status in runs["status"] if status != "ok")
    if counts:
        statuses = ", ".join(f"{count} {status}" for status, count in counts.items())
        text = f"Of {counted(len(runs), 'run')}: {statuses}."
        text += " The tuning table shows with which values." * bool(folder.tunings)
        yield Sentence(text, counts.keys() != {"skipped"})
    if len(runs) < planned:
        yield Sentence(f"The tables have {len(runs)} of the sweep's {planned} runs.", True)
