"""The state's way between the driver, which has all of it, and ranks, which may have parts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from impl.distributed.launcher.job import Job
from impl.distributed.launcher.watch import ByRank
from impl.parallel.layout import Layout
from impl.parallel.learner import Learner
from impl.parallel.parts import deal
from impl.serialization.states import placed
from impl.train.state import TrainState


class Request(NamedTuple):
    """For the rank's part of the state. Any other question of a rank's is a `Part`."""

    layout: Layout


def fetch(job: Job, learner: Learner, state: TrainState) -> None:
    """Unlike a job's argument, what is fetched is freed once it has been loaded."""
    state.optimizer.state.clear()  # to make room
    mine = job.ask(Request(learner.layout))
    learner.adopt(mine.pop("strategy"))
    state.load_state_dict(mine)


def hand_in(job: Job, learner: Learner, state: TrainState) -> Any:
    """Returns the driver's answer."""
    return job.ask(placed(learner.part(state.view()), "cpu"))


def answer(requests: Sequence[Request], whole: Mapping[str, Any]) -> ByRank:
    return ByRank(deal(whole, [each.layout for each in requests]))
