"""The one training loop that a rank runs. How the work is spread is up to the strategy's engine."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import impl.distributed as dist
from impl import Tensor
from impl.data.order import GlobalBatch, slice_sizes
from impl.data.samples import Samples
from impl.generator import select_stream
from impl.nn.normalisation import in_short_batch
from impl.parallel.base import Engine
from impl.parallel.objective import Sums
from impl.train.config import LoopConfig
from impl.train.modes import evaluating
from impl.train.sources.base import BatchSource, Steps
from impl.train.state import EpochResult, Evaluation, TrainState
from impl.train.stats import Meter, Stats

WARM_UP_STEPS = 4  # Of each batch size: one may set things up, two are recorded, one is replayed.


class Epoch:
    """The remaining steps of an epoch, which it gives out in intervals."""

    def __init__(self, steps: Iterator[Steps]) -> None:
        self._steps, self.is_over = steps, False
        self._next: Steps | None = None

    def interval(self, done: int, periods: Collection[int | None]) -> Iterator[Steps]:
        """Yield steps until their count, now at `done`, reaches a multiple of one of the periods.

        It then looks ahead, so that `is_over` is true right after the epoch's last step.
        """
        due = min((every - done % every for every in periods if every), default=math.inf)
        while (steps := self._next or next(self._steps, None)) and due:
            count = int(min(due, len(steps.rows)))
            self._next = (
                steps._replace(rows=steps.rows[count:]) if count < len(steps.rows) else None
            )
            due -= count
            yield steps._replace(rows=steps.rows[:count])
        self._next, self.is_over = steps, steps is None


def first_steps(train: BatchSource, state: TrainState, config: LoopConfig) -> Steps:
    """Return the steps that a run begins with, without changing its state."""
    start = replace(state, epoch=0, step=0, steps=0, cursor=[], stats=Stats())
    return next(train.epoch(start, replace(config, epochs=1, max_steps=None)))


def warm_up(engine: Engine, state: TrainState, train: BatchSource, config: LoopConfig) -> None:
    """Load the kernels and record a step of each batch size, so that no clock includes that.

    These are real steps, so the caller must load a state afterwards.
    """
    first, mesh = first_steps(train, state, config), engine.mesh
    size = (train.count or 0) % config.batch_size or first.size
    own = None if first.own is None else int(slice_sizes(size, mesh.dp_size)[mesh.dp_rank])
    last = Steps(first.samples, first.rows[:, : size if own is None else max(own, 1)], size, own)
    select_stream(0, dist.get_rank())
    for steps in (first, last) * WARM_UP_STEPS:
        with in_short_batch.set_to(steps.size < config.batch_size):
            engine.train_step(steps.samples, steps.batch(0))
    engine.end_interval()


def step(engine: Engine, state: TrainState, train: Samples, batch: GlobalBatch) -> Sums:
    """Take one step on the samples that `batch` indexes, and return this rank's sums."""
    select_stream(state.seed, state.epoch, state.step, dist.get_rank())
    sums = engine.take_step(train, batch, state.seed, state.steps)
    if state.schedule and not state.plateau:
        state.schedule.step()
    state.step += 1
    state.steps += 1
    return sums


def evaluate(engine: Engine, state: TrainState, data: BatchSource, batch_size: int) -> Stats:
    """Score each sample once in evaluation mode, and return the figures of all ranks."""
    select_stream(state.seed, state.epoch, state.step, dist.get_rank())
    meter = Meter(engine.device)
    with evaluating(engine.model, *engine.objective.modules()):
        scored, sums = engine.evaluate(data.scoring_batches(batch_size))
    return meter.stop(scored, engine.objective.names(training=False), sums)


def fit(
    engine: Engine,
    state: TrainState,
    train: BatchSource,
    validation: BatchSource | None,
    config: LoopConfig,
    scored: Mapping[str, BatchSource] | None = None,
) -> Iterator[Stats]:
    """Train from where `state` is, and yield the figures of each interval of steps.

    An interval ends with an epoch, at one of the config's pauses, at an evaluation or at a sample.
    Between intervals no clock runs, and the ranks' states are all that is needed to go on. The
    model's modules stay in the modes that they are in.

    The scores of `validation` go into each epoch's entry of the history. The named parts in
    `scored` are evaluated whenever the config says so, into `state.evaluations`.

    `step_plateau` says when a `ReduceLROnPlateau` is stepped.
    """
    periods = (*config.pauses, config.sample_every, config.evaluate_every)
    if state.order != (order := config.order(train.description)):
        # A position in other data means nothing.
        state.order, state.step, state.stats, state.cursor = order, 0, Stats(), []
    while state.epoch < config.epochs:
        epoch = Epoch(train.epoch(state, config))
        while not epoch.is_over:
            meter = Meter(engine.device)
            sums, samples = engine.objective.zeros(training=True), 0
            for steps in epoch.interval(state.steps, periods):
                sums = _take(engine, state, steps, config.batch_size, sums)
                samples += 0 if dist.get_rank() else len(steps.rows) * steps.size
            stats = meter.stop(
                samples, engine.objective.names(training=True), sums, engine.end_interval()
            )
            state.stats += stats
            scores: dict[str, Stats] = {}
            if scored and config.is_evaluation_due(state.steps, state.epoch + 1, epoch.is_over):
                size = config.evaluation_batch
                scores = {name: evaluate(engine, state, x, size) for name, x in scored.items()}
                state.evaluations += [Evaluation(state.steps, state.epoch + 1, state.stats, scores)]
            if epoch.is_over:
                _end_epoch(engine, state, validation, config)
            step_plateau(state, scored or (), scores, state.history[-1] if epoch.is_over else None)
            yield stats


def watched_figure(mode: str, names: Collection[str]) -> str:
    """Return which of the measured figures a `ReduceLROnPlateau` of that mode is stepped on."""
    metrics = [name for name in names if name != "loss"]
    if mode == "min" or "accuracy" in metrics:
        return "loss" if mode == "min" else "accuracy"
    if len(metrics) != 1:
        raise ValueError(
            'ReduceLROnPlateau with mode="max" watches the accuracy or the only metric, but the '
            f'metrics are {metrics}. Give one, use mode="min" for the loss, or give no schedule '
            "and step it in a callback's on_epoch_end."
        )
    return metrics[0]


def step_plateau(
    state: TrainState,
    parts: Collection[str],
    scores: Mapping[str, Stats],
    ended: EpochResult | None,
) -> None:
    """Step a `ReduceLROnPlateau` after an interval, if that gave the figures which it watches.

    If one of the scored `parts` is named "validation", those are its `scores`. Otherwise they are
    the validation figures of an epoch that has `ended`, or else its training figures. All of them
    are pooled, so the ranks decide alike.
    """
    of_epoch = ended and (ended.validation or ended.train)
    if state.plateau and (stats := scores.get("validation") if "validation" in parts else of_epoch):
        state.plateau.step(stats.means[watched_figure(state.plateau.mode, stats.means)])


def _take(engine: Engine, state: TrainState, steps: Steps, batch_size: int, sums: Sums) -> Sums:
    """Take the steps, and return `sums` with this rank's added.

    After a step, the engine may take a stretch of the next ones in one native call.
    """
    taken, count = 0, len(steps.rows)
    has_python_between = engine.pace or (state.schedule and not state.plateau)
    with in_short_batch.set_to(steps.size < batch_size):
        while taken < count:
            sums += step(engine, state, steps.samples, steps.batch(taken))
            taken += 1
            if taken == count or has_python_between:
                continue
            if stretch := engine.repeat_step(steps.samples, steps.batch(slice(taken, None)), sums):
                state.step += stretch.steps
                state.steps += stretch.steps
                if stretch.error is not None:
                    raise stretch.error
                sums, taken = stretch.result, taken + stretch.steps
                # Leave the generator where the last of these steps would have.
                select_stream(state.seed, state.epoch, state.step - 1, dist.get_rank())
    return sums


def _end_epoch(
    engine: Engine, state: TrainState, validation: BatchSource | None, config: LoopConfig
) -> None:
    """Score the validation data, add the epoch to the history, and move on to the next."""
    scores = evaluate(engine, state, validation, config.evaluation_batch) if validation else None
    rate = state.optimizer.param_groups[0].get("lr")
    rate = rate.item() if isinstance(rate, Tensor) else rate  # A schedule changes it in place.
    state.history.append(
        EpochResult(state.epoch + 1, state.stats, scores, dist.get_world_size(), rate)
    )
    state.epoch, state.step, state.stats = state.epoch + 1, 0, Stats()
