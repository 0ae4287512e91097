"""The order of an experiment's runs.

A machine's speed drifts, so runs that will be compared are made one after another.
Simulated runs come last, since they run side by side and would disturb a real time.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from harness.experiment.choices.base import Choice
from harness.experiment.choices.speeds import EmulatedLink
from harness.experiment.choices.strategies import DDP, Counterpart
from harness.experiment.reading import Experiment
from harness.experiment.settings import Settings


@dataclass(frozen=True)
class Run:
    """One training run: a cell of the sweep, and which of its repeats this is."""

    settings: Settings
    repeat: int  # counted from 0


def plan(experiment: Experiment) -> list[tuple[Run, ...]]:
    """Order an experiment's runs, in groups that train the same model on the same batches.

    The runs of a group differ only in the framework, and in how that does the work. Every second
    repeat reverses the order within a group. Either all of a group's runs are simulated, or none.
    """
    groups: defaultdict[tuple[Settings, bool], list[Settings]] = defaultdict(list)
    for cell in experiment.cells:
        groups[cell.reference(), cell.is_simulated].append(cell)
    ordered = [list(_beside_their_references(members)) for members in groups.values()]
    runs = [
        tuple(Run(cell, repeat) for cell in (reversed(members) if repeat % 2 else members))
        for repeat in range(experiment.repeats)
        for members in ordered
    ]
    return sorted(runs, key=lambda group: group[0].settings.is_simulated)


def _beside_their_references(cells: list[Settings]) -> Iterator[Settings]:
    """Yield a group's cells, with torch in the middle of those of ours that are compared with it.

    Emulated links come last.
    """
    theirs = [cell.strategy for cell in cells if isinstance(cell.strategy, Counterpart)]
    counterparts: dict[Choice, Choice] = {x: each for each in theirs for x in (each, each.ours)}
    rivals: defaultdict[tuple[Choice, Choice], list[Settings]] = defaultdict(list)
    links = sorted(dict.fromkeys(x.link for x in cells), key=lambda x: isinstance(x, EmulatedLink))
    for cell in sorted(cells, key=lambda cell: links.index(cell.link)):
        rivals[cell.link, counterparts.get(cell.strategy, DDP)].append(cell)
    for members in rivals.values():
        ours = [cell for cell in members if cell.framework == "impl"]
        half = (len(ours) + 1) // 2
        yield from (*ours[:half], *(x for x in members if x.framework == "torch"), *ours[half:])
