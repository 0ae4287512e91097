"""The order of the runs. A machine's speed drifts, so runs that are compared are neighbours."""

from collections import defaultdict
from dataclasses import dataclass

from harness.experiment.reading import Experiment
from harness.experiment.settings import Settings


@dataclass(frozen=True)
class Run:
    settings: Settings
    repeat: int  # counted from 0


def plan(experiment: Experiment) -> list[tuple[Run, ...]]:
    """Groups of runs that differ only in what one framework has, and so are compared.

    Torch runs in the middle of its group, and the order turns round with each repeat.
    """
    groups: defaultdict[Settings, list[Settings]] = defaultdict(list)
    for cell in experiment.cells:
        groups[cell.reference()].append(cell)
    for members in groups.values():
        ours = [cell for cell in members if cell.framework == "impl"]
        theirs, half = [cell for cell in members if cell not in ours], (len(ours) + 1) // 2
        members[:] = *ours[:half], *theirs, *ours[half:]
    return [
        tuple(Run(cell, repeat) for cell in (reversed(members) if repeat % 2 else members))
        for repeat in range(experiment.repeats)
        for members in groups.values()
    ]
