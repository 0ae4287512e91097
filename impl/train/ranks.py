"""What a `Trainer`'s ranks run. They never touch a file, and leave every decision to the driver."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from threadpoolctl import threadpool_limits

import impl
import impl.distributed as dist
from impl.data.samples import Samples
from impl.distributed.launcher.job import Job
from impl.distributed.launcher.process import once_per_process
from impl.distributed.world import joined
from impl.parallel.shards import data_parallel
from impl.parallel.strategy import Objective, Strategy
from impl.train import loop
from impl.train.state import TrainState
from impl.train.tally import Tally

_REPORT_EVERY_S = 0.1


@dataclass(frozen=True)
class Kit:
    """What each rank gets a copy of."""

    state: TrainState
    objective: Objective
    shards: int | None
    transport: str
    threads: int
    compile: bool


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
    state, since = kit.state, Tally()
    unsent, sent_at, reason = [], 0.0, None
    with _strategy(job, kit) as strategy:
        finer = replace(course, pauses=(*course.pauses, interval))
        for tally in loop.fit(strategy, state, data, validation, finer):
            since += tally
            if not (job.rank or reason) and (
                reason := strategy.compiled and strategy.compiled.reason
            ):
                job.report(reason)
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
            if is_due and not job.ask(None if job.rank else state.state_dict()):
                return


def evaluate(job: Job, kit: Kit, data: Samples, batch_size: int) -> Tally:
    with _strategy(job, replace(kit, shards=None)) as strategy:
        return loop.evaluate(strategy, kit.state, data, batch_size)


@contextmanager
def _strategy(job: Job, kit: Kit) -> Iterator[Strategy]:
    model, optimizer = kit.state.model, kit.state.optimizer
    limits = once_per_process("threads", lambda: threadpool_limits(kit.threads))
    with limits, joined(job, kit.transport):
        yield data_parallel(
            model, optimizer, kit.objective, kit.shards, allow_unused=True, compile=kit.compile
        )


def _is_any_summoned(job: Job) -> bool:
    """The summons reaches each rank at its own moment, and all must pause at one step."""
    dist.all_reduce(flag := impl.tensor(job.is_summoned), dist.ReduceOp.MAX)
    return bool(flag)
