"""All that training needs to go on from where it is, on any number of ranks."""

import copy
import functools
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from impl import nn, optim
from impl.autograd.methods.conversion import to_device
from impl.parallel.base import ParallelConfig
from impl.parallel.rank_state import require_same_strategy
from impl.serialization.states import encode_item
from impl.torch_objects import is_torch, unwrapped
from impl.train.parameters import groups_of, regroup, shapes_of
from impl.train.stats import Stats

PROGRESS = ("seed", "epoch", "step", "steps", "order")  # The fields that are saved as they are.


@dataclass(frozen=True)
class EpochResult:
    """The figures of one finished epoch."""

    epoch: int  # It is counted from 1.
    train: Stats
    validation: Stats | None
    workers: int  # The number at the epoch's end.
    lr: float | None  # The first parameter group's, at the epoch's end.

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read an entry of a checkpoint's history."""
        stats = {k: saved[k] and Stats.from_dict(saved[k]) for k in ("train", "validation")}
        return cls(**{**saved, **stats})

    @functools.cached_property
    def encoded(self) -> str:
        """The entry for a checkpoint's history, which every later checkpoint repeats."""
        return encode_item(asdict(self))


@dataclass(frozen=True)
class Evaluation:
    """The scores of the held-out parts of the data, at one step of training."""

    steps: int  # The steps that were finished in all epochs.
    epoch: int  # The epoch of the last of them, counted from 1.
    train: Stats  # That epoch's figures up to this step.
    scores: Mapping[str, Stats]  # By the name of the part.

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read an entry of a checkpoint's evaluations."""
        scores = {part: Stats.from_dict(stats) for part, stats in saved["scores"].items()}
        return cls(saved["steps"], saved["epoch"], Stats.from_dict(saved["train"]), scores)

    @property
    def seconds(self) -> float:
        """The time that the evaluation took."""
        return sum(stats.seconds for stats in self.scores.values())

    @functools.cached_property
    def encoded(self) -> str:
        """The entry for a checkpoint's evaluations, which every later checkpoint repeats."""
        return encode_item(asdict(self))


# The lists of a state that only ever grow, with the class of their entries. A rank hands in only
# its new entries, and each is encoded only once, so that a long run's pauses stay short.
LOGS: dict[str, type[EpochResult | Evaluation]] = {
    "history": EpochResult,
    "evaluations": Evaluation,
}


@dataclass
class TrainState:
    """The model, the optimiser and the schedule, with how far training has come."""

    model: nn.Module
    optimizer: optim.Optimizer
    schedule: optim.lr_scheduler.LRScheduler | None = None  # See `plateau` for when it steps.
    seed: int = 0  # Each step's random stream derives from this, the step and the rank.
    epoch: int = 0  # The epochs that are finished.
    step: int = 0  # The steps that are finished in the current epoch.
    steps: int = 0  # The steps that are finished in all epochs.
    order: str = ""  # What `LoopConfig.order` says of the current epoch's data.
    cursor: list[Any] = field(default_factory=list)  # The batch source's place in the epoch.
    stats: Stats = field(default_factory=Stats)  # The current epoch's figures so far.
    history: list[EpochResult] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    strategy: list[dict[str, Any]] | None = None  # A strategy's state by rank, on the driver.

    @property
    def seconds(self) -> float:
        """The time that training and evaluation have taken so far."""
        finished = [stats for epoch in self.history for stats in (epoch.train, epoch.validation)]
        return sum(each.seconds for each in (self.stats, *finished, *self.evaluations) if each)

    @property
    def plateau(self) -> Any:
        """The schedule if it is a `ReduceLROnPlateau`, ours or torch's, and otherwise None.

        That kind is stepped on an evaluation's figure, and any other after each step.
        """
        schedule, kind = unwrapped(self.schedule), optim.lr_scheduler.ReduceLROnPlateau
        return schedule if isinstance(schedule, kind) or is_torch(schedule, kind.__name__) else None

    def is_at_multiple_of(self, periods: Iterable[int | None]) -> bool:
        """Say whether the step count is a multiple of one of the periods. None stands for never."""
        return any(period and self.steps % period == 0 for period in periods)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state on the CPU, which further training does not change."""
        return copied(self.full_view())

    def full_view(self) -> dict[str, Any]:
        """Return what `state_dict` does, but share the tensors that are on the CPU."""
        logs = {name: [*getattr(self, name)] for name in LOGS}
        return self.view() | logs | {"strategy": self.strategy}

    def view(self) -> dict[str, Any]:
        """Return all but the logs and the strategy's state. Tensors on the CPU are shared."""
        return {
            "model": to_device(self.model.state_dict(), "cpu"),
            "optimizer": to_device(self.optimizer.state_dict(), "cpu"),
            "schedule": self.schedule and self.schedule.state_dict(),
            **{name: getattr(self, name) for name in PROGRESS},
            "cursor": self.cursor,
            "kinds": self._kinds(),
            "tally": asdict(self.stats),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load a state, or raise ValueError if it is of another kind of optimiser or schedule."""
        for part, kind in self._kinds().items():
            if saved["kinds"][part] != kind:
                raise ValueError(f"its {part} is {saved['kinds'][part]}, but this one is {kind}")
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(copy.deepcopy(saved["schedule"]))
        self.strategy = saved.get("strategy")
        self._load_progress(saved)

    def load_what_fits(self, saved: Mapping[str, Any]) -> None:
        """Load the progress, and the weights whose names and shapes are the model's."""
        shapes = shapes_of(self.model.state_dict())
        fitting = {name: x for name, x in saved["model"].items() if shapes.get(name) == x.shape}
        self.model.load_state_dict(fitting, strict=False)
        self._load_progress(saved)

    def load_checkpoint(self, path: Path, saved: Mapping[str, Any], config: ParallelConfig) -> None:
        """Load all of a checkpoint, or else change nothing and raise a ValueError that names it."""
        before, groups = self.state_dict(), groups_of(self.optimizer)
        try:
            if saved.get("reshaped"):
                named = dict(self.model.named_parameters())
                regroup(self.optimizer, [[named[x] for x in names] for names in saved["groups"]])
            self.load_state_dict(require_same_strategy(config, saved))
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            regroup(self.optimizer, groups)
            self.load_state_dict(before)
            raise ValueError(f"{path} does not fit this training run: {error}") from None

    def _load_progress(self, saved: Mapping[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in PROGRESS})
        vars(self).update({name: [*saved[name]] for name in LOGS})
        self.stats, self.cursor = Stats.from_dict(saved["tally"]), saved.get("cursor", [])

    def _kinds(self) -> dict[str, str]:
        """Name the classes of the optimiser and the schedule, which a loaded state must match."""
        return {
            "optimizer": type(unwrapped(self.optimizer)).__name__,
            "schedule": type(unwrapped(self.schedule)).__name__ if self.schedule else "none",
        }


def copied(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a full state. Only its logs are shared, since their entries never change."""
    return {key: value if key in LOGS else copy.deepcopy(value) for key, value in saved.items()}
