"""The sentences on speed against torch: who was faster, by how much, and with what spread."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from harness.experiment.labels import counted, label
from harness.report.comparison import Folder
from harness.report.fastest import Fastest, fastest_at_equal_cores, problem_axes
from harness.report.pairs import Cell, Pair
from harness.report.sentence import Sentence, all_of
from harness.report.series import group_by
from harness.report.shares import shares_in
from harness.report.table import factor_text, range_text


class _Ratio(NamedTuple):
    """A series of ours against one of torch's, with a speed-up for each pair of runs."""

    label: str  # the settings that tell this pair from the others
    ratios: "pd.Series[float]"
    kind: str = "fair"  # a key of `_CAVEATS`

    @property
    def speed_up(self) -> float:
        """The median of torch's epoch time over ours."""
        return float(self.ratios.median())

    @property
    def winner(self) -> str:
        """The faster framework, or "neither" if the speed-up is printed as 1.00."""
        ratio = round(self.speed_up, 2)
        return "neither" if ratio == 1 else "impl" if ratio > 1 else "torch"


# Each kind of pair gets a separate sentence, which starts with this text. That keeps unfair
# comparisons out of the headline.
_CAVEATS = {
    "fair": "",
    "bridged": "On torch's own module, so with torch's engine on both sides: ",
    "oversubscribed": "Oversubscribed, with ranks that share a core or a GPU: ",
    "emulated": "On an emulated link, which both frameworks crossed: ",
    "unlike": "With strategies that differ in detail from torch's, and so are unchecked: ",
    "lossy": "With strategies that send less or do not wait, and so differ from DDP: ",
    "wrong": "Where parity failed, so that the two did not compute the same: ",
}


def speed_against_torch(folder: Folder) -> Iterator[Sentence]:
    """Yield the sentences on a folder's speed-ups, the fair comparisons first."""
    candidates = (_ratio_of(cell, pair) for cell in folder.cells for pair in cell.pairs)
    pairs = [pair for pair in candidates if not pair.ratios.empty]
    by_kind = group_by(pairs, lambda pair: pair.kind)
    for kind, caveat in _CAVEATS.items():
        if kind in by_kind:
            yield Sentence(caveat + _who_was_faster(by_kind[kind]), kind == "wrong")
    yield from _against_plain_ddp(folder.cells)
    yield from _shares(folder.cells)
    if pairs:
        yield Sentence(_spread(pairs))
    else:
        yield Sentence(f"There is no speed-up, since {_why_no_pair(folder)}.")
    yield from _at_equal_cores(folder.cells, problem_axes(folder.grid[0].axes))


def _ratio_of(cell: Cell, pair: Pair) -> _Ratio:
    """Take a pair's speed-ups, and name it with our transport and any unusual reference."""
    ours = pair.first
    name = (cell.name_of(ours) + ours.transport_suffix + pair.against).removeprefix("impl").strip()
    return _Ratio(name or "one worker", pair.speed_ups, _kind(cell, pair))


def _kind(cell: Cell, pair: Pair) -> str:
    """Classify a comparison by how fair it is, as a key of `_CAVEATS`."""
    if pair.parity == "fail":
        return "wrong"
    if pair.is_unequal:
        return "lossy"
    if pair.first.departs:
        return "unlike"
    if cell.oversubscribed or cell.is_emulated:
        return "oversubscribed" if cell.oversubscribed else "emulated"
    return "bridged" if pair.first.is_bridged else "fair"


def _against_plain_ddp(cells: list[Cell]) -> Iterator[Sentence]:
    """Yield a sentence on the comparisons in which torch would have been faster with plain DDP."""
    slower, count = [], 0
    for cell in cells:
        for pair in cell.pairs:
            plain = cell.against_plain(pair)
            if not (pair.speed_ups.empty or plain.speed_ups.empty):
                count += 1
                if plain.speed_ups.median() < pair.speed_ups.median():
                    slower.append(_ratio_of(cell, plain))
    if slower:
        yield Sentence(
            f"Torch's own strategy was slower than its plain DDP in {len(slower)} of "
            f"{counted(count, 'comparison')}. Against plain DDP there, {_who_was_faster(slower)}"
        )


def _shares(cells: list[Cell]) -> Iterator[Sentence]:
    """Yield a sentence on the engine's share of the speed-ups, and on the transport's."""
    if not (shares := list(shares_in(cells))):
        return
    engine, transport = (
        range_text(pd.Series([ratios.median() for ratios in each]), ".2f", "x")
        for each in ([x.engine for x in shares], [x.transport for x in shares])
    )
    scope = f"Over {len(shares)} speed-ups" if len(shares) > 1 else "Of the speed-up over gloo"
    yield Sentence(f"{scope}, our engine gave {engine} and our transport {transport}.")


def _at_equal_cores(cells: list[Cell], axes: list[str]) -> Iterator[Sentence]:
    """Yield a sentence on each framework's fastest setting, if either had several to choose from.

    `axes` are the swept settings that a comparison holds equal, such as the batch size.
    """

    def name(best: Fastest) -> str:
        where = f"{label(best.ours.series.settings, axes)} on {counted(best.cores, 'core')}".strip()
        if best.ours.label == best.theirs.label:
            return f"{where}, both with {best.ours.label}"
        return f"{where}, impl with {best.ours.label} and torch with {best.theirs.label}"

    candidates = (_Ratio(name(best), best.speed_ups) for best in fastest_at_equal_cores(cells))
    if pairs := [pair for pair in candidates if not pair.ratios.empty]:
        opening = "With each framework's fastest setting at equal cores and batch"
        yield Sentence(f"{opening}, {_who_was_faster(pairs)}")


def _who_was_faster(pairs: list[_Ratio]) -> str:
    """Say how often each framework won among the pairs, and give the range of the speed-ups."""
    ranked = sorted(pairs, key=lambda pair: pair.speed_up)
    worst, best = ranked[0], ranked[-1]
    wins = Counter(pair.winner for pair in pairs)
    if len(pairs) == 1:
        if best.winner == "neither":
            return f"impl and torch were equally fast per epoch ({best.label})."
        loser = "torch" if best.winner == "impl" else "impl"
        factor = factor_text(max(best.speed_up, 1 / best.speed_up))
        return f"{best.winner} was {factor} as fast as {loser} per epoch ({best.label})."
    if wins["neither"] == len(pairs):
        score = "impl and torch were equally fast"
    elif len(wins) == 1:
        score = f"{best.winner} was faster in {all_of(len(pairs), 'comparison')}"
    else:
        score = f"impl was faster in {wins['impl']} of {len(pairs)} comparisons"
        score += "".join(f", and {x} in {wins[x]}" for x in ("torch", "neither") if wins[x])
    median = statistics.median(pair.speed_up for pair in pairs)
    return (
        f"{score}. Per epoch, impl was a median of {factor_text(median)} as fast as torch, from "
        f"{factor_text(worst.speed_up)} ({worst.label}) to "
        f"{factor_text(best.speed_up)} ({best.label})."
    )


def _spread(pairs: list[_Ratio]) -> str:
    """Describe the speed-up that varied most over seeds and repeats, or say that none repeated."""
    if not (repeated := [pair for pair in pairs if len(pair.ratios) > 1]):
        return "Each pair was timed once, so the spread is unknown. --set repeats=3 measures it."
    widest = max(repeated, key=lambda pair: pair.ratios.max() / pair.ratios.min())
    span = f"from {factor_text(widest.ratios.min())} to {factor_text(widest.ratios.max())}"
    runs = f"its {len(widest.ratios)} pairs of runs"
    text = f"Over {runs}, the speed-up ranged {span}."
    if len(pairs) > 1:
        text = f"The least steady speed-up ranged {span} over {runs} ({widest.label})."
    if unclear := sum(pair.ratios.min() < 1 < pair.ratios.max() for pair in repeated):
        text += f" In {counted(unclear, 'comparison')}, each side won at least once."
    return text


def _why_no_pair(folder: Folder) -> str:
    """Explain why a folder has no pair of runs that gives a speed-up."""
    runs = folder.results.runs
    frameworks = runs.loc[runs["status"] == "ok", "framework"].unique()
    if len(frameworks) < 2:
        return f"only runs of {frameworks[0]} finished" if len(frameworks) else "no run finished"
    return "no command timed both frameworks under the same settings and on the same link"
