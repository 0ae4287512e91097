"""What a training rank runs, for `Trainer` and the harness alike.

A rank never touches a file, and leaves every decision to its driver.
"""

import functools
import gc
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

import impl
import impl.distributed as dist
from impl.autograd.methods.conversion import to_device
from impl.backend import pickling
from impl.backend.threads import limited_threads
from impl.compiler import EagerWarning
from impl.distributed.comm.algorithms import Algorithm
from impl.distributed.world import joined
from impl.launcher.job import Job
from impl.launcher.packing import WithSubstitutes
from impl.launcher.process import once_per_process
from impl.parallel.base import Engine, ParallelConfig, TrainSpec, build_engine
from impl.parallel.mesh import all_gather_stacked
from impl.parallel.objective import MISWEIGHTED, Objective
from impl.pytree import leaves
from impl.torch_objects import Facade, unwrapped
from impl.train import loop
from impl.train.config import LoopConfig
from impl.train.messages import Notice, Pause, Sample, StateRequest
from impl.train.parameters import shapes_of
from impl.train.python_state.changes import Changes, rank_changes
from impl.train.python_state.module_state import ModuleState
from impl.train.python_state.snapshot import Saved, Snapshot
from impl.train.sources.base import BatchSource, Place
from impl.train.state import TrainState
from impl.train.stats import Stats

_REPORT_EVERY_S = 0.1
_NO_GLOBALS = ModuleState([])


@dataclass(frozen=True)
class RankSpec:
    """All that a rank is set up from, apart from the data. Each rank has a copy of its own."""

    state: TrainState
    objective: Objective
    strategy: ParallelConfig
    max_grad_norm: float | None
    compile: bool
    threads: int
    device: impl.device
    transport: str
    link: dist.Link | None
    algorithm: str | Algorithm = "auto"
    module_state: ModuleState = _NO_GLOBALS  # The driver's, if it has sent the model.
    keeps_checkpoints: bool = True
    compute: dist.Compute | None = None

    @property
    def simulation(self) -> dist.Compute | None:
        """What `Executor.run` needs to simulate the ranks, or None if they are real."""
        return self.compute or dist.Compute() if self.transport == "simulated" else None

    def without_weights(self) -> WithSubstitutes:
        """Return a form of this spec that arrives in another process with zeros for its tensors.

        Untouched zeros take no memory, and each rank then fetches only the shards that it keeps.
        """
        state = replace(self.state, strategy=None)
        optimizer, model = unwrapped(state.optimizer), unwrapped(state.model)
        kept = leaves(list(optimizer.state.values()))
        tensors = [*model.state_dict(keep_vars=True).values(), *kept]
        if isinstance(state.model, Facade):
            from impl.interop.facades.tensors import sent_as_zeros

            zeros = [(x, reduction) for x in tensors if (reduction := sent_as_zeros(x))]
        else:
            arrays = [tensor._array for tensor in filter(impl.is_tensor, tensors)]
            zeros = [(pickling.outgoing(x), (np.zeros, (x.shape, x.dtype))) for x in arrays]
        return WithSubstitutes(replace(self, state=state), zeros)


@contextmanager
def open_rank(job: Job, spec: RankSpec) -> Iterator["Rank"]:
    """Set up this rank for the block: its device, its threads, its peers and its strategy."""
    if not job.plan.threaded:
        gc.collect()  # The last job's model is in reference cycles, and takes up memory.
    for name in spec.module_state.sync(job.ask):
        text = f"{name} cannot be sent, so the workers have it as their import makes it."
        job.report(Notice(text))
    model, optimizer = spec.state.model, spec.state.optimizer
    if spec.device.type == "cuda":
        if _is_in_caller(job):  # The caller's own model stays on the GPU that it is on.
            impl.cuda.set_device(spec.device)
        for module in (model, *spec.objective.modules()):
            module.cuda()
    compile = spec.compile and not isinstance(model, Facade)  # Torch's work cannot be recorded.
    train_spec = TrainSpec(model, optimizer, spec.objective, spec.max_grad_norm, compile)
    limits = once_per_process("threads", lambda: limited_threads(spec.threads))
    peers = joined(job, spec.transport, spec.algorithm, spec.link, spec.compute)
    with _torch_settings(spec), limits, peers:
        yield Rank(job, spec, build_engine(spec.strategy, train_spec))


class Rank:
    """One rank of a training job, which talks to the `Driver`. `open_rank` makes it."""

    def __init__(self, job: Job, spec: RankSpec, engine: Engine) -> None:
        self.engine, self.state = engine, spec.state
        self._job, self._spec = job, spec
        self._loss_holder = SimpleNamespace(loss_fn=unwrapped(spec.objective.loss_fn))
        self._unsampled = Stats()  # The figures since the monitor's last sample.
        self._notify: Callable[[Any], None] = functools.cache(job.report)  # Each goes once.

    @property
    def place(self) -> Place:
        """Where this rank reads its batch sources."""
        mesh = self.engine.mesh
        return Place(mesh.dp_rank, mesh.dp_size, self.engine.device, self._job)

    def load_state(self, *, is_own_model: bool = False) -> None:
        """Fetch this rank's shards of the driver's state, and load them.

        Unlike a job's argument, what is fetched is freed once it has been loaded. `StateRequest`
        explains `is_own_model`.
        """
        self.state.optimizer.state.clear()  # This makes room for what arrives.
        saved = self._job.ask(StateRequest(self.engine.sharding_plan, is_own_model))
        if attributes := saved.get("attributes"):  # They include the buffers that steps have made.
            Changes(self.state, self._loss_holder).apply(attributes)
        self.engine.load_rank_state(saved.pop("strategy"))
        self.state.load_state_dict(saved)
        self._unsampled = saved["unsampled"]

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Take steps in the block that `load_state` will then undo, as for a warm-up.

        No state could be loaded if they made or resized a buffer. So in that case, the Python
        attributes go back to what they were, and the first real step makes the buffer again.
        """
        model = self.state.model
        changes, before = Changes(self.state, self._loss_holder), shapes_of(model.state_dict())
        yield
        if shapes_of(model.state_dict()) != before:
            changes.undo()

    def train(
        self,
        data: BatchSource,
        validation: BatchSource | None,
        config: LoopConfig,
        scored: Mapping[str, BatchSource] | None = None,
    ) -> Iterator[None]:
        """Train until the last epoch ends or the driver says to stop, and yield after each pause.

        At a pause, all ranks hand in their state and wait for the driver. They pause at an epoch's
        end, at `config.pauses`, after an evaluation, and at the next sample after the driver has
        asked them to. The arguments are those of `loop.fit`.
        """
        job, state = self._job, self.state
        unsent, sent_at = [], 0.0
        periods = (*config.pauses, config.evaluate_every)
        snapshot = self._snapshot()
        for stats in loop.fit(self.engine, state, data, validation, config, scored):
            self._notify_of_problems(stats)
            self._unsampled += stats
            if not state.step or state.is_at_multiple_of([config.sample_every]):
                unsent.append(Sample(state.steps, self._epochs_done(data), self._unsampled))
                self._unsampled = Stats()
            is_pause = not state.step or state.is_at_multiple_of(periods)
            is_pause = is_pause or self._is_pause_requested()
            if is_pause or time.monotonic() > sent_at + _REPORT_EVERY_S:
                if unsent and job.rank == 0:
                    job.report(unsent)
                unsent, sent_at = [], time.monotonic()
            if is_pause:
                earlier, snapshot = snapshot, self._snapshot()
                if not self._pause(self._changed_attributes(earlier, snapshot)):
                    return
                yield

    def _epochs_done(self, data: BatchSource) -> float:
        """Return the epochs so far, with a fraction. A stream is judged by its last epoch."""
        state = self.state
        count = data.count or (state.history[-1].train.samples if state.history else math.inf)
        return state.epoch + min(1, state.stats.samples / count)

    def _pause(self, attributes: Saved) -> bool:
        """Hand this rank's state to the driver, and return whether training goes on."""
        state = self.state
        new = {  # The driver has the earlier entries.
            "history": [] if state.step else state.history[-1:],
            "evaluations": [each for each in state.evaluations[-1:] if each.steps == state.steps],
        }
        rank_state = self.engine.rank_state(state.view() | new)
        return self._job.ask(to_device(Pause(rank_state, attributes, self._unsampled), "cpu"))

    def _is_pause_requested(self) -> bool:
        """Say whether any rank has been asked to pause. They hear of it at different steps."""
        return bool(all_gather_stacked(impl.tensor(self._job.pause_requested)).any())

    def _notify_of_problems(self, stats: Stats) -> None:
        """Tell the driver if steps run eagerly, or if the loss's denominator is unknown."""
        if reason := self.engine.compiled and self.engine.compiled.reason:
            text = f"Steps run eagerly, since {reason}. To hide this, give compile=False."
            self._notify(Notice(text, EagerWarning))
        validated = None if self.state.step else self.state.history[-1].validation
        if stats.misweighted or (validated and validated.misweighted):
            self._notify(Notice(MISWEIGHTED))

    def _snapshot(self) -> Snapshot:
        """Record the Python state of the model, the optimiser, the schedule and the loss."""
        return Snapshot(self.state, self._loss_holder, sample_arrays=True)

    def _changed_attributes(self, earlier: Snapshot, now: Snapshot) -> Saved:
        """Encode the attributes changed between two snapshots, and warn of any that stay behind."""
        is_split = self.engine.is_split or getattr(self._spec.strategy, "replicas_differ", False)
        changed, left_behind = rank_changes(now, earlier, is_split and self._job.world_size > 1)
        matters = self._spec.keeps_checkpoints or not _is_in_caller(self._job)
        for name in left_behind if matters else ():
            text = (
                f"{name} changes during training, but neither comes back from the workers nor goes "
                "into checkpoints. If training depends on it, keep it in a buffer, in the "
                "optimiser's state, or as plain data in an attribute of the model."
            )
            self._notify(Notice(text))
        return changed


def train(
    job: Job, spec: RankSpec, data: BatchSource, validation: BatchSource | None, config: LoopConfig
) -> None:
    """Run one rank of `Trainer.fit`."""
    with open_rank(job, spec) as rank:
        data, validation = data.at(rank.place), validation and validation.at(rank.place)
        rank.load_state()
        for _ in rank.train(data, validation, config):
            pass


def evaluate(job: Job, spec: RankSpec, data: BatchSource, batch_size: int) -> Stats:
    """Run one rank of `Trainer.evaluate`, and return the figures of all ranks."""
    with open_rank(job, spec) as rank:
        engine = rank.engine
        engine.model.load_state_dict(job.ask(StateRequest(engine.sharding_plan))["model"])
        return loop.evaluate(engine, rank.state, data.at(rank.place), batch_size)


def _torch_settings(spec: RankSpec) -> AbstractContextManager[None]:
    """Return the context in which torch has this rank's settings, if the model is torch's."""
    model: Any = spec.state.model
    return model.on_rank(spec.threads) if isinstance(spec.state.model, Facade) else nullcontext()


def _is_in_caller(job: Job) -> bool:
    """Say whether the job's only rank runs in the caller's process, on the caller's own objects."""
    return job.world_size == 1 and job.plan.threaded and not job.plan.borrowed
