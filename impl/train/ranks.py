"""What a `Trainer`'s ranks run. They never touch a file, and leave every decision to the driver."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import impl
import impl.distributed as dist
from impl.backend import travel
from impl.data.samples import Samples
from impl.distributed.launcher.job import Job
from impl.distributed.launcher.packing import Abridged
from impl.distributed.launcher.process import once_per_process
from impl.distributed.world import joined
from impl.parallel.learner import Learner, Recipe, Setup, start
from impl.parallel.objective import Objective
from impl.train import handover, loop
from impl.train.state import TrainState
from impl.train.tally import Tally

_REPORT_EVERY_S = 0.1


@dataclass(frozen=True)
class Kit:
    """What each rank gets a copy of."""

    state: TrainState
    objective: Objective
    recipe: Recipe
    max_grad_norm: float | None
    transport: str
    link: dist.Link | None
    threads: int
    compile: bool
    device: impl.device  # of the driver's model

    def hollow(self) -> Abridged:
        """It arrives with zeros, which take up no memory, where a rank will fetch its own part."""
        state = replace(self.state, strategy=None)
        kept = [x for each in state.optimizer.state.values() for x in each.values()]
        tensors = [x for x in (*state.model.state_dict().values(), *kept) if impl.is_tensor(x)]
        zeros = [
            (travel.outgoing(x._array), (np.zeros, (x._array.shape, x._array.dtype)))
            for x in tensors
        ]
        return Abridged(replace(self, state=state), zeros)


class Sample(NamedTuple):
    """The steps since the last one."""

    steps: int
    epochs: float  # done so far
    tally: Tally


def train(
    job: Job,
    kit: Kit,
    data: Samples,
    validation: Samples | None,
    course: loop.Course,
    interval: int,
) -> None:
    """Reports lists of samples, and why it runs eagerly. At a pause, asks whether to go on."""
    since, unsent, sent_at, reason = Tally(), [], 0.0, None
    state = kit.state
    with _learner(job, kit) as learner:
        handover.fetch(job, learner, state)
        data, validation = data.to(learner.device), validation and validation.to(learner.device)
        finer = replace(course, pauses=(*course.pauses, interval))
        for tally in loop.fit(learner, state, data, validation, finer):
            since += tally
            if not (job.rank or reason) and learner.compiled and learner.compiled.reason:
                job.report(reason := learner.compiled.reason)
            if not state.step or state.steps % interval == 0:
                epochs = state.epoch + state.tally.samples / len(data)
                unsent.append(Sample(state.steps, epochs, since))
                since = Tally()
            is_due = not state.step or any(state.steps % each == 0 for each in course.pauses)
            is_due = is_due or _is_any_summoned(job)
            if is_due or time.monotonic() > sent_at + _REPORT_EVERY_S:
                if unsent and job.rank == 0:
                    job.report(unsent)
                unsent, sent_at = [], time.monotonic()
            if is_due and not handover.hand_in(job, learner, state):
                return


def evaluate(job: Job, kit: Kit, data: Samples, batch_size: int) -> Tally:
    with _learner(job, kit) as learner:
        learner.model.load_state_dict(job.ask(handover.Request(learner.layout))["model"])
        return loop.evaluate(learner, kit.state, data.to(learner.device), batch_size)


@contextmanager
def _learner(job: Job, kit: Kit) -> Iterator[Learner]:
    if not job.plan.threaded:
        gc.collect()  # the last job's model, which lies in cycles
    model, optimizer = kit.state.model, kit.state.optimizer
    if kit.device.type == "cuda":
        if job.world_size == 1 and job.plan.threaded:  # it may be the caller's own model
            impl.cuda.set_device(kit.device)
        model.cuda()
    setup = Setup(
        model, optimizer, kit.objective, kit.max_grad_norm, kit.compile, allow_unused=True
    )
    limits = once_per_process("threads", lambda: threadpool_limits(kit.threads))
    with limits, joined(job, kit.transport, link=kit.link):
        yield start(kit.recipe, setup)


def _is_any_summoned(job: Job) -> bool:
    """The summons reaches each rank at its own moment, and all must pause at one step."""
    dist.all_reduce(flag := impl.tensor(job.is_summoned), dist.ReduceOp.MAX)
    return bool(flag)
