"""All that training needs to go on from where it is, on any number of ranks."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from impl import nn, optim
from impl.parallel.learner import Recipe
from impl.parallel.parts import suited_to
from impl.serialization.states import placed
from impl.train.tally import Tally

PLACE = ("seed", "epoch", "step", "steps", "order")


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """After the block, each module is in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def seconds_spent(saved: Mapping[str, Any]) -> float:
    """On the training and evaluation behind a saved state."""
    finished = [epoch[part] for epoch in saved["history"] for part in ("train", "validation")]
    return float(sum(tally["seconds"] for tally in (*finished, saved["tally"]) if tally))


@dataclass(frozen=True)
class EpochResult:
    epoch: int  # counted from 1
    train: Tally
    validation: Tally | None
    workers: int  # at its end, as is the next
    lr: float | None

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        tallies = {key: saved[key] and Tally(**saved[key]) for key in ("train", "validation")}
        return cls(**{**saved, **tallies})


@dataclass
class TrainState:
    model: nn.Module
    optimizer: optim.Optimizer
    schedule: optim.lr_scheduler.LRScheduler | None = None  # stepped with the optimiser
    seed: int = 0  # the whole random state: each step's streams derive from it and the place
    epoch: int = 0  # epochs finished
    step: int = 0  # steps finished in the current epoch
    steps: int = 0  # and in all epochs
    order: str = ""  # the samples that the current epoch runs through, in words
    tally: Tally = field(default_factory=Tally)  # of the current epoch. Its samples are used up.
    history: list[EpochResult] = field(default_factory=list)
    strategy: list[dict[str, Any]] | None = None  # each rank's own. Only the driver has this.

    def state_dict(self) -> dict[str, Any]:
        """A copy on the CPU, which training does not change."""
        return copy.deepcopy(self.view()) | {"strategy": self.strategy}

    def view(self) -> dict[str, Any]:
        """What a rank has of that, in the memory that it trains in if that is the CPU's."""
        return {
            "model": placed(self.model.state_dict(), "cpu"),
            "optimizer": placed(self.optimizer.state_dict(), "cpu"),
            "schedule": self.schedule and self.schedule.state_dict(),
            **{name: getattr(self, name) for name in PLACE},
            "kinds": self._kinds(),
            "tally": asdict(self.tally),
            "history": list(map(asdict, self.history)),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for part, kind in self._kinds().items():
            if saved["kinds"][part] != kind:
                raise ValueError(f"its {part} is {saved['kinds'][part]}, but this one is {kind}")
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(copy.deepcopy(saved["schedule"]))
        vars(self).update({name: saved[name] for name in PLACE})
        self.tally = Tally(**saved["tally"])
        self.history = list(map(EpochResult.from_dict, saved["history"]))
        self.strategy = saved.get("strategy")

    def load_checkpoint(self, path: Path, saved: Mapping[str, Any], recipe: Recipe) -> None:
        """All of it or nothing. `path` is for the message."""
        before = self.state_dict()
        try:
            self.load_state_dict(suited_to(recipe, saved))
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            self.load_state_dict(before)
            raise ValueError(f"{path} does not fit this training run: {error}") from None

    def _kinds(self) -> dict[str, str]:
        return {
            "optimizer": type(self.optimizer).__name__,
            "schedule": type(self.schedule).__name__ if self.schedule else "none",
        }
