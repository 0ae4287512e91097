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
    """Groups of runs: a reference run and those of ours that are compared with it.

    The reference runs in the middle of its group, and the order turns round with each repeat.
    """
    groups: defaultdict[Settings, list[Settings]] = defaultdict(list)
    for cell in experiment.cells:
        members = groups[cell.reference()]
        if cell.framework == "impl":
            members.append(cell)
    planned = set(experiment.cells)
    for reference, members in groups.items():
        if reference in planned:
            members.insert((len(members) + 1) // 2, reference)
    return [
        tuple(Run(cell, repeat) for cell in (reversed(members) if repeat % 2 else members))
        for repeat in range(experiment.repeats)
        for members in groups.values()
    ]
