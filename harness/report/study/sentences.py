"""The sentences that open the report of a study: who won, how surely, and what tuning chose."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from harness.experiment.labels import counted, label, listed, varying
from harness.report.sentence import Sentence, all_of, first_few
from harness.report.series import Series, group_by
from harness.report.study.design import Study
from harness.report.study.ranking import Ranking, are_timed_apart, criteria_text, obstacle
from harness.report.study.tuning import Tuning, across_links
from harness.report.table import factor_text

_MAX_VERDICTS = 12  # More rankings than this are left to the table.
_MAX_NAMED = 8  # A sentence on tuning names this many series.
ONE_SEED = "With one seed, the spread is unknown."


def winners(study: Study) -> Iterator[Sentence]:
    """Yield a tally of the winners, and then the verdict under each set of conditions."""
    where, noun = ("on", "link") if study.conditions == ["link"] else ("in", "setting")
    contested = [ranking for ranking in study.rankings if len(ranking.contenders) > 1]
    for by, rankings in group_by(contested, lambda ranking: criteria_text([ranking])).items():
        verdicts = group_by(rankings, _verdict)
        if len(verdicts) == 1:
            ((verdict, (first, *others)),) = verdicts.items()
            everywhere = f"{where.capitalize()} {all_of(len(rankings), noun)}"
            scope = everywhere if others else first.group.label and f"With {first.group.label}"
            opening = f"{scope}, ranked" if scope else "Ranked"
            yield Sentence(f"{opening} {by}: {verdict}")
            continue
        yield Sentence(f"Ranked {by}: {_tally(rankings, where, noun)}")
        for verdict, alike in verdicts.items() if len(contested) <= _MAX_VERDICTS else ():
            yield Sentence(f"With {listed(ranking.group.label for ranking in alike)}: {verdict}")
    if any(_met_at_once(series) for ranking in contested for series in ranking.ranked[:1]):
        yield Sentence(
            "A leader met the target at its first evaluation, and may have reached it much "
            "earlier. Give a harder target, or a smaller evaluate_every.",
            is_bad=True,
        )


def _tally(rankings: list[Ranking], where: str, noun: str) -> str:
    """Say how often each contender won, and how often none did, as in "on 2 of 3 links"."""
    wins, total = Counter(x.winner.name for x in rankings if x.winner), len(rankings)
    if not wins:
        leads = Counter(x.ranked[0].name for x in rankings if x.ranked).most_common()
        leaders = [f"{name} led {where} {count}" for name, count in leads]
        text = f"there was no clear winner {where} any of the {counted(total, noun)}."
        return f"{text} {listed(leaders)}." if leaders else text
    has_spread = all(ranking.has_spread for ranking in rankings)
    (name, count), *others = wins.most_common()
    share = all_of(total, noun) if count == total else f"{count} of {counted(total, noun)}"
    first = f"{name} {'won' if has_spread else 'led'} {where} {share}"
    remarks = [listed([first, *(f"{other} {where} {n}" for other, n in others)]) + "."]
    if undecided := total - wins.total():
        remarks.append(f"{where.capitalize()} {undecided}, there was no clear winner.")
    remarks += [ONE_SEED] * (not has_spread)
    if shared := sum(map(_is_oversubscribed, rankings)):
        remarks.append(f"{where.capitalize()} {shared}, ranks had to share a core or a GPU.")
    return " ".join(remarks)


def _is_oversubscribed(ranking: Ranking) -> bool:
    """Say whether a ranking rests on the times of ranks that shared a core or a GPU."""
    return ranking.criterion.is_time and any(series.oversubscribed for series in ranking.ranked)


def _verdict(ranking: Ranking) -> str:
    """Say who leads a ranking, by how much and how surely, and who is missing from it."""
    remarks = [_lead(ranking) if ranking.ranked else "none could be ranked."]
    if ranking.ranked and not ranking.has_spread:
        remarks.append(ONE_SEED)
    able = [series for series in ranking.contenders if not obstacle(series)]
    missed = [series for series in able if ranking.cost(series) == math.inf]
    for always, alike in group_by(missed, lambda x: x.seconds_to_target.min() == math.inf).items():
        how_often = " in half the runs or more" * (not always)
        remarks.append(f"{listed(x.name for x in alike)} missed the target{how_often}.")
    if unable := [f"{x.name} ({obstacle(x)})" for x in ranking.contenders if x not in able]:
        remarks.append(f"Not ranked: {listed(unable)}.")
    if _is_oversubscribed(ranking):
        remarks.append("Ranks had to share a core or a GPU, which distorts these times.")
    is_apart = any(are_timed_apart(series, ranking.ranked[0]) for series in ranking.ranked)
    if ranking.criterion.is_time and is_apart:
        remarks.append("Different commands timed them. Give --fresh to time them together.")
    return " ".join(remarks)


def _lead(ranking: Ranking) -> str:
    """Give the leader's figure, set it against the baseline's, and name its closest rivals."""

    def figure(series: Series) -> str:
        text = ranking.criterion.text(ranking.criterion.values(series))
        return text + f" ({series.failures})" * bool(series.failures)

    leader, *others = ranking.ranked
    verb = "won" if ranking.winner and ranking.has_spread else "led"
    text, baseline = f"{leader.name} {verb} with {figure(leader)}", ranking.baseline
    if baseline and baseline in others:
        ratio = ranking.speed_up(leader)
        against = f"against {baseline.name}'s {figure(baseline)}"
        text += f", {factor_text(ratio)} as fast as {baseline.name}" if ratio else f", {against}"
    if ranking.close:
        rivals = listed(series.name for series in ranking.close)
        if all(ranking.cost(series) == ranking.cost(leader) for series in ranking.close):
            return f"{text}, in a tie with {rivals}."
        spread = "the spread over seeds" if ranking.has_seeds else "the spread over repeats"
        if ranking.criterion.costs(leader).max() == math.inf:
            spread += ", which includes a miss"
        return f"{text}, but its lead over {rivals} is within {spread}."
    if others and others[0] is not baseline:
        return f"{text}. Next came {others[0].name} with {figure(others[0])}."
    return f"{text}."


def _met_at_once(series: Series) -> bool:
    """Say whether most runs of a series met the target at their first evaluation."""
    return bool(series.to_target("step").median() <= series.evaluations["step"].min())


def choices(tunings: Sequence[Tuning]) -> Iterator[Sentence]:
    """Yield what tuning chose, and a warning for each choice at the edge of its grid."""
    if not (shown := across_links(tunings)):
        return
    names = tuning_names(shown)

    def for_whom(alike: list[Tuning]) -> str:
        if len(alike) == len(shown):
            return " throughout" * (len(shown) > 1)
        if len(alike) > _MAX_NAMED:
            return f" for {len(alike)} of {len(shown)} series"
        return f" for {listed(names[tuning] for tuning in alike)}"

    if chosen := group_by((x for x in shown if x.has_choice), lambda tuning: tuning.choice):
        texts = [choice + for_whom(alike) for choice, alike in chosen.items()]
        yield Sentence(f"By validation loss, tuning chose {first_few(texts, _MAX_NAMED)}.")
    edges = [(x, label(x.kept.settings, [axis]), end) for x in shown for axis, end in x.edges()]
    for (value, end), alike in group_by(edges, lambda edge: edge[1:]).items():
        yield Sentence(
            f"Warning: {value}, chosen{for_whom([edge[0] for edge in alike])}, is at the edge of "
            f"the grid. A {end.removesuffix('st')}r value may be better, so extend the grid.",
            is_bad=True,
        )
    if lost := [tuning for tuning in shown if not tuning.has_choice]:
        yield Sentence(
            f"Warning: tuning could not choose{for_whom(lost)}, since no value finished most of "
            "its runs. The first value is shown.",
            is_bad=True,
        )


def tuning_axes(tunings: Sequence[Tuning]) -> list[str]:
    """List the settings that tell tunings apart, the framework among them if there are two."""
    rows = [tuning.kept.settings for tuning in tunings]
    has_both = len({row["framework"] for row in rows}) > 1
    return ["framework"] * has_both + [x for x in varying(rows) if x not in tunings[0].axes]


def tuning_names(tunings: Sequence[Tuning]) -> dict[Tuning, str]:
    """Name each tuning by the settings that tell it from the others, such as "topk workers=2"."""
    axes = [axis for axis in tuning_axes(tunings) if axis not in ("framework", "strategy")]
    has_strategies = "strategy" in tuning_axes(tunings)
    has_both = "framework" in tuning_axes(tunings)

    def name(series: Series) -> str:
        strategy = has_strategies and series.settings["strategy"]
        is_named = has_both and (series.is_torch or not strategy)
        first = f"{series.settings['framework'] * is_named} {strategy or ''}".strip()
        return f"{first} {label(series.settings, axes)}".strip()

    return {tuning: name(tuning.kept) for tuning in tunings}
