"""One rank's model and optimiser in either framework, seen through NumPy values."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from threadpoolctl import threadpool_limits

from harness.experiment.settings import Settings
from impl.backend import Array
from impl.data.images import Images, Split
from impl.distributed.launcher.job import Job

Arrays = dict[str, Array]


@dataclass(frozen=True)
class State:
    weights: Arrays
    optimizer: dict[str, Arrays] = field(default_factory=dict)  # by kind, then by parameter


@dataclass(frozen=True)
class Epoch:
    """One epoch on one rank. What the framework does not measure is None."""

    epoch: int
    train_loss: float
    test_correct: int
    test_samples: int
    seconds: float
    payload_bytes: int
    sent_bytes: int | None = None
    communication_s: float | None = None


class Trainee(ABC):
    """The frameworks share torch's names, so what does not train is written here once."""

    framework: ModuleType
    model: Any
    optimizer: Any
    transport: str

    @abstractmethod
    def warm_up(self) -> None:
        """Get ready to be timed, and leave the state as it was."""

    @abstractmethod
    def epochs(self) -> Iterator[Epoch]: ...

    @abstractmethod
    def step(self, batch: Array) -> float:
        """The training loop's own step. Returns the mean loss of the global batch."""

    def weights(self) -> Arrays:
        return _arrays(self.model.state_dict())

    def gradients(self) -> Arrays:
        return _arrays({name: each.grad for name, each in self.model.named_parameters()})

    def state(self) -> State:
        kept: dict[str, Arrays] = {}
        for name, parameter in self.model.named_parameters():
            for kind, array in _arrays(self.optimizer.state.get(parameter, {})).items():
                kept.setdefault(kind, {})[name] = array
        return State(self.weights(), kept)

    def restore(self, state: State) -> None:
        self.model.load_state_dict(self._tensors(state.weights))
        kept = {
            number: self._tensors(
                {k: each[name] for k, each in state.optimizer.items() if name in each}
            )
            for number, (name, _) in enumerate(self.model.named_parameters())
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": kept})

    def update(self, gradients: Arrays) -> None:
        """One optimiser step on given gradients."""
        for name, parameter in self.model.named_parameters():
            parameter.grad = self.framework.tensor(gradients[name])
        self.optimizer.step()

    def _samples(self, data: Images, split: Split, count: int | None = None) -> tuple[Any, Any]:
        inputs = data.standardise(split.pixels[:count])
        return self.framework.from_numpy(inputs), self.framework.tensor(split.labels[:count])

    def _tensors(self, arrays: Arrays) -> dict[str, Any]:
        return {name: self.framework.tensor(array) for name, array in arrays.items()}


@contextmanager
def open_trainee(job: Job, settings: Settings, data: Images) -> Iterator[Trainee]:
    """Join the other ranks with a new model, under the run's thread limit."""
    module = "harness.ranks.ours" if settings.framework == "impl" else "harness.ranks.reference"
    opened: AbstractContextManager[Trainee] = importlib.import_module(module).join(
        job, settings, data
    )
    with threadpool_limits(settings.threads), opened as trainee:
        yield trainee


def _arrays(tensors: dict[str, Any]) -> Arrays:
    return {
        name: each.detach().numpy().copy() for name, each in tensors.items() if each is not None
    }
