"""The tables of a study: its ranking, and the grid that tuning chose from."""

import math
from collections.abc import Callable, Iterator

from harness.experiment.labels import listed
from harness.report.comparison import Folder
from harness.report.metrics import LOSS, Metric
from harness.report.notes import on_paced_times, on_the_engine
from harness.report.series import Series
from harness.report.study.design import Study
from harness.report.study.ranking import Ranking, criteria_text
from harness.report.study.sentences import ONE_SEED, tuning_axes
from harness.report.study.tuning import Tuning, across_links
from harness.report.table import (
    MISSING,
    Table,
    factor_text,
    median_text,
    number_text,
    range_text,
    seconds_text,
    setting_text,
)

Column = Callable[[Ranking, Series], str]  # formats a column's value for one contender


def ranking_table(folder: Folder) -> Table | None:
    """Build the main table of a folder's study, with a row for each contender and condition."""
    if not (study := folder.study):
        return None
    entries = [(ranking, series) for ranking in study.rankings for series in ranking.contenders]
    keys = [*study.conditions, *study.subject]
    columns = {
        axis: [_setting(x, axis, study) for _, x in entries] for axis in keys + study.details
    }
    for heading, text_of in _columns(study):
        texts = [text_of(ranking, series) for ranking, series in entries]
        if set(texts) - {MISSING, "ok", "baseline"} or heading == "rank":
            columns[heading] = texts
    return Table(
        f"Results by {listed(study.subject)}" + f" in {folder.name}" * bool(folder.name),
        list(columns),
        len(keys),
        list(map(list, zip(*columns.values(), strict=True))),
        list(_notes(study, folder)),
        len(study.conditions),
        [n for n, (x, series) in enumerate(entries) if series is x.winner and x.has_spread],
    )


def _setting(series: Series, axis: str, study: Study) -> str:
    """Format a contender's value of a setting. Torch is named where it stands among ours."""
    if series.name.partition(" ")[0] == "torch" and axis in study.subject:
        return f"torch {series.settings[axis] or ''}".strip()
    return setting_text(series.settings[axis])


def _columns(study: Study) -> Iterator[tuple[str, Column]]:
    """Yield the heading and the format of each column that the ranking table may have."""
    contenders = [series for ranking in study.rankings for series in ranking.contenders]
    has_target = any(series.target for series in contenders)
    yield "rank", _rank
    yield "s to target", lambda _, x: _starred(seconds_text(x.seconds_to_target), x)
    if not has_target or any(x.criterion.heading == "epoch s" for x in study.rankings):
        yield "epoch s", lambda _, x: _starred(range_text(x.values("epoch_time_s"), ".3f"), x)
    yield "over baseline", _over_baseline
    yield "steps to target", lambda _, x: _at_target(x, "step", ".0f")
    if any(series.values("sent_mb_per_epoch").any() for series in contenders):
        yield "MB to target", lambda _, x: _at_target(x, "sent_mb", ".1f")
        if not has_target:
            yield "sent MB", lambda _, x: median_text(x.values("sent_mb_per_epoch"), ".1f")
    yield "staleness", lambda _, x: median_text(x.values("staleness"), ".1f")
    decisive = [ranking.criterion.metric for ranking in study.rankings]
    targets = [Metric(x.target.metric) for x in contenders if x.target]
    for metric in filter(None, [*(series.metric for series in contenders), *decisive, *targets]):
        yield metric.heading, _metric_column(metric)
    yield "runs", _status


def _metric_column(metric: Metric) -> Column:
    """Return the format of a metric's final values."""
    return lambda _, series: metric.text(series.values(metric.column))


def _rank(ranking: Ranking, series: Series) -> str:
    """Format a contender's place, with "=" if the spread cannot tell it from the leader."""
    if series not in ranking.ranked or len(ranking.contenders) == 1:
        return MISSING
    place = 1 + sum(ranking.cost(other) < ranking.cost(series) for other in ranking.ranked)
    is_close = series in ranking.close or (place == 1 and bool(ranking.close))
    return f"{place}{'=' * is_close}"


def _starred(text: str, series: Series) -> str:
    """Put a star after a time if its runs were oversubscribed."""
    return text + "*" * (series.oversubscribed and text != MISSING)


def _over_baseline(ranking: Ranking, series: Series) -> str:
    """Format how many times as fast as the baseline a contender was."""
    if series is ranking.baseline:
        return "baseline"
    return factor_text(ratio) if (ratio := ranking.speed_up(series)) else MISSING


def _at_target(series: Series, column: str, form: str) -> str:
    """Format a column's median at the target, or a dash if most runs missed it."""
    median = series.to_target(column).median()
    return number_text(median, form) if median < math.inf else MISSING


def _status(_: Ranking, series: Series) -> str:
    """Name a series' unfinished runs and a failed parity check, or return "ok"."""
    problems = series.failures, "parity failed" * (series.parity == "fail")
    return ", ".join(filter(None, problems)) or "ok"


def _notes(study: Study, folder: Folder) -> Iterator[str]:
    """Yield the notes under the ranking table, which also make its caption in LaTeX."""
    rankings = study.rankings
    contenders = [series for ranking in rankings for series in ranking.contenders]
    yield f"Ranked {criteria_text(rankings)}."
    yield from on_the_engine(contenders)
    yield from on_paced_times(contenders)
    if (most := max(len(series.runs) for series in contenders)) > 1:
        yield f"Figures are medians of up to {most} runs, with their range in brackets."
    if any(ranking.close for ranking in rankings):
        yield "= marks the places that are within the spread of the leader's runs."
    if not all(ranking.has_spread for ranking in rankings):
        yield ONE_SEED
    if any(x.seconds_to_target.eq(math.inf).any() for x in contenders):
        yield "A run that missed the target counts as the slowest."
    if folder.tunings:
        yield f"Each row has the {listed(folder.tunings[0].axes)} with its least validation loss."
    if any(ranking.group.clock != "real" for ranking in rankings):
        yield "Times are compared only within one link."
    if any(series.oversubscribed for series in contenders):
        yield "* Oversubscribed: ranks had to share a core or a GPU."


def tuning_table(folder: Folder) -> Table | None:
    """Build the table of each tuned value's validation loss, or return None if none is tuned."""
    if not (tunings := across_links(folder.tunings)):
        return None
    axes = tuning_axes(tunings)
    keys = [*axes, *tunings[0].axes]
    entries = [(tuning, series) for tuning in tunings for series in tuning.candidates]
    rows = [
        [*(setting_text(x.settings[key]) for key in keys), _loss(x), _choice(tuning, x)]
        for tuning, x in entries
    ]
    notes = [
        "The least median wins, and a run that did not finish counts as the worst. The test part "
        "has no say. All other tables and figures show only the chosen values."
    ]
    if len(tunings) < len(folder.tunings):
        notes.append("Every link led to the same choices, so only the first is shown.")
    if folder.has_both:
        notes.append("A speed-up pairs our choice with torch's runs of the same values.")
    title = "Tuning" + f" in {folder.name}" * bool(folder.name)
    strong = [n for n, (x, series) in enumerate(entries) if series is x.kept and x.has_choice]
    headings = [*keys, "validation loss", "choice"]
    return Table(title, headings, len(keys), rows, notes, len(axes), strong)


def _loss(series: Series) -> str:
    """Format the validation loss of a series' finished runs, and name its other runs."""
    loss = LOSS.text(series.values("validation_loss"))
    return ", ".join(filter(None, (loss * (loss != MISSING), series.failures))) or MISSING


def _choice(tuning: Tuning, series: Series) -> str:
    """Say whether tuning chose a series, and whether that is at the edge of the grid."""
    if series is not tuning.kept or not tuning.has_choice:
        return MISSING
    return "chosen, at the edge" if any(tuning.edges()) else "chosen"
