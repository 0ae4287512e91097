"""One interface to a rank of either framework, so that both are timed and compared alike."""

import copy
import functools
import hashlib
import importlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.experiment.building import build_partition
from harness.experiment.settings import Settings
from harness.ranks.gpus import Gpu, GpuStatus
from harness.tasks.base import Task
from harness.tasks.data import TaskData
from impl.backend.threads import limited_threads
from impl.data.labelled import Split
from impl.data.samples import Samples
from impl.distributed import Timeline
from impl.launcher.garbage import collection_paused
from impl.launcher.job import Job
from impl.launcher.process import once_per_process
from impl.pytree import leaves
from impl.train.modes import evaluating
from impl.train.sources.base import BatchSource, Place
from impl.train.sources.indexed import Indexed
from impl.train.state import EpochResult, Evaluation

Array = NDArray[Any]
Arrays = dict[str, Array]


@dataclass(frozen=True)
class State:
    """A model's and an optimiser's full state as NumPy arrays, which either framework can load."""

    weights: Arrays
    buffers: Arrays
    optimizer: dict[str, Arrays] = field(default_factory=dict)  # By kind, and then by parameter.
    steps: int = 0  # The steps that the schedule has taken.
    phase: int = 0  # Under local SGD, the steps since the ranks last averaged their weights.


class Measured(NamedTuple):
    """Which figures of its traffic a run has. That depends on what carries the traffic."""

    payload: bool  # what is handed to all-reduces
    sent: bool
    waiting: bool


class FrameworkAdapter(ABC):
    """One rank's model and optimiser, seen through NumPy values.

    The frameworks have the same names, so whatever does not train is written here once.
    """

    framework: ModuleType
    task: Task
    model: Any
    optimizer: Any
    schedule: Any
    device: Any
    timeline: Timeline | None = None  # Only our framework records one.
    met_dropout = False  # Whether a step has used dropout. Only the reference looks.
    _job: Job
    _inputs: Any  # The inputs of the training samples.
    _without_dropout: Callable[[], AbstractContextManager[Any]]

    @abstractmethod
    def get_ready(self) -> tuple[list[EpochResult], list[Evaluation]]:
        """Warm up, load the driver's state, and return the epochs and evaluations that it has."""

    @abstractmethod
    def train(self) -> Iterator[EpochResult | Evaluation]:
        """Train to the end, and yield each evaluation and then each epoch once it is finished."""

    @abstractmethod
    def step(self, batch: Array) -> float:
        """Take the training loop's own step without dropout, and return the global batch's loss."""

    @abstractmethod
    def compilation(self) -> tuple[bool | None, str | None]:
        """Say whether the steps ran compiled, with the reason if they should have but did not.

        The answer is None if this rank has no step to compile, as a parameter server has none.
        """

    @abstractmethod
    def transport(self) -> str:
        """Name what has carried the gradients. Ours settles that only once it has sent some."""

    @abstractmethod
    def measured(self) -> Measured:
        """Say which figures of the traffic this rank's epochs have."""

    @abstractmethod
    def algorithms(self) -> dict[str, int] | None:
        """Return the bytes that each all-reduce algorithm was handed. Gloo does not tell."""

    @abstractmethod
    def gpu(self) -> Gpu:
        """Describe the GPU that a `cuda` run is on."""

    def require_on(self, kind: str) -> None:
        """Raise unless the model and the data are on that kind of device, as the results claim."""
        for name, tensor in {**self._trained(), "the data": self._inputs}.items():
            if tensor.device.type != kind:
                raise RuntimeError(f"this is a run on {kind}, but {name} is on {tensor.device}")

    @abstractmethod
    def rewind(self, state: State, batch: Array) -> None:
        """Load a state, so that the next step on such a batch is as it would be within a run."""

    def mean_over_ranks(self, arrays: Arrays) -> Arrays:
        """Return the mean of the arrays that the ranks pass. Only ours implements this."""
        raise NotImplementedError

    def predict(self, rows: Array) -> Array:
        """Return the model's output in evaluation mode, for these training samples, as one row."""
        with evaluating(self.model), self.framework.no_grad(), self._without_dropout():
            output = self._output(self._inputs[self.framework.tensor(rows)])
        if isinstance(output, Mapping):  # A pipeline's ranks may get the keys in another order.
            output = [output[key] for key in sorted(output, key=str)]
        return np.concatenate(
            [to_array(x).ravel() for x in filter(self.framework.is_tensor, leaves(output))]
        )

    def digests(self) -> dict[str, str]:
        """Return the SHA-256 of each `state_dict` entry. Ranks must agree on any common key."""
        return {name: digest(to_array(each)) for name, each in self.model.state_dict().items()}

    @abstractmethod
    def weights(self) -> Arrays | None:
        """Return the full model's `state_dict`, or None if the driver already has the weights."""

    def to_float64(self) -> None:
        """Compute in float64 from now on, if the model can. Only the reference implements this."""
        raise NotImplementedError

    def kink_margin(self, batch: Array) -> float:
        """Return how close a step on this batch comes to a kink. Only the reference can tell."""
        raise NotImplementedError

    def local_gradients(self) -> Arrays:
        """Return this rank's gradients before the last step's exchange, if that rounded them."""
        return {}

    def gradients(self) -> Arrays:
        """Return copies of the last step's gradients, by the parameter's name."""
        return copied_arrays({name: each.grad for name, each in self._trained().items()})

    def state(self) -> State:
        """Return a copy of the model's, the optimiser's and the schedule's state."""
        moments: dict[str, Arrays] = {}
        for name, parameter in self._trained().items():
            for kind, array in copied_arrays(self.optimizer.state.get(parameter, {})).items():
                moments.setdefault(kind, {})[name] = array
        steps = self.schedule.last_epoch if self.schedule else 0
        return replace(model_state(self.model, self.framework), optimizer=moments, steps=steps)

    def restore(self, state: State) -> None:
        """Load a state into the model, the optimiser and the schedule."""
        values = state.weights | state.buffers
        self.model.load_state_dict({name: self.framework.tensor(x) for name, x in values.items()})
        moments = {
            number: {
                kind: self._laid_out_like(parameter, arrays[name])
                for kind, arrays in state.optimizer.items()
                if name in arrays
            }
            for number, (name, parameter) in enumerate(self._trained().items())
        }
        groups, schedule = copy.deepcopy(self._at_step_zero)
        moments = {number: each for number, each in moments.items() if each}  # as Adagrad needs
        self.optimizer.load_state_dict({"param_groups": groups, "state": moments})
        if self.schedule:
            self.schedule.load_state_dict(schedule)
            advance(self.schedule, state.steps)

    def update(self, gradients: Arrays) -> None:
        """Take one optimiser step on the given gradients."""
        for name, parameter in self._trained().items():
            grad = gradients.get(name)
            parameter.grad = None if grad is None else self._laid_out_like(parameter, grad)
        self._apply_gradients()

    @abstractmethod
    def _apply_gradients(self) -> None:
        """Step the optimiser on the gradients that the parameters now hold."""

    @abstractmethod
    def _trained(self) -> dict[str, Any]:
        """Return the optimiser's parameters by name, in its own order."""

    @abstractmethod
    def _output(self, inputs: Any) -> Any:
        """Return the full model's output on every rank."""

    def _set_schedule(self, schedule: Any) -> None:
        """Keep the schedule, and remember its first state so that `restore` can wind it back."""
        self.schedule = schedule
        groups = self.optimizer.state_dict()["param_groups"]
        self._at_step_zero = copy.deepcopy((groups, schedule and schedule.state_dict()))

    def _samples(self, split: Split, count: int | None = None) -> tuple[Any, Any]:
        """Return a split's first `count` standardised inputs and their labels, on the device."""
        inputs = self.framework.from_numpy(self.task.data.model_inputs(split, count))
        return inputs.to(self.device), self.framework.tensor(split.labels[:count]).to(self.device)

    def _sources(
        self, settings: Settings, resident: Mapping[str, Samples], place: Place
    ) -> dict[str, BatchSource]:
        """Return the batch source of each part of the data. `resident` has those in memory."""
        if on_cluster := self.task.data.on_cluster:
            return {name: source.at(place) for name, source in on_cluster.items()}
        make = functools.partial(build_partition, settings, self.task.data)
        partitions = {"train": self._job.shared("partition", make)}
        return {name: Indexed(x, partitions.get(name), place=place) for name, x in resident.items()}

    def _laid_out_like(self, parameter: Any, array: Array) -> Any:
        """Make a tensor in the parameter's memory layout, which torch's fused optimisers assume."""
        values = self.framework.tensor(array)
        is_alike = values.shape == parameter.shape
        return self.framework.empty_like(parameter).copy_(values) if is_alike else values


def model_state(model: Any, framework: ModuleType) -> State:
    """Return copies of a model's parameters and buffers, with no optimiser state."""
    tensors = model.state_dict(keep_vars=True)
    weights = {k: x for k, x in tensors.items() if isinstance(x, framework.nn.Parameter)}
    return State(
        copied_arrays(weights),
        copied_arrays({k: x for k, x in tensors.items() if k not in weights}),
    )


def to_array(tensor: Any) -> Array:
    """Return a tensor's values as a NumPy array, which on the CPU shares the tensor's memory."""
    return tensor.detach().cpu().numpy()


def copied_arrays(tensors: dict[str, Any]) -> Arrays:
    """Copy named tensors to NumPy arrays, leaving out any that is None."""
    return {name: to_array(each).copy() for name, each in tensors.items() if each is not None}


def digest(array: Array) -> str:
    """Return the SHA-256 of an array's values."""
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()


def advance(schedule: Any, steps: int) -> list[float]:
    """Step a schedule with no optimiser step in between, and return the rates that it passed."""
    rates = []
    with warnings.catch_warnings(action="ignore"):  # Torch warns of exactly that.
        for _ in range(steps):
            rates += schedule.get_last_lr()
            schedule.step()
    return rates


@contextmanager
def open_adapter(job: Job, settings: Settings, data: TaskData) -> Iterator[FrameworkAdapter]:
    """Join the other ranks with a new model, under the run's thread limit."""
    join = _framework_module(settings.framework).join
    limits = once_per_process("threads", lambda: limited_threads(settings.threads))
    with limits, join(job, settings, data) as adapter:
        adapter.require_on(settings.device)
        yield adapter


def gpu_status(job: Job, framework: str) -> GpuStatus:
    """Describe the GPU that this rank of the framework would train on, or say why it has none."""
    return _framework_module(framework).gpu_status(job)


def _framework_module(framework: str) -> ModuleType:
    """Import a framework's adapter on demand, so that a worker loads only that one's libraries."""
    name = "ours" if framework == "impl" else "reference"
    with collection_paused():
        return importlib.import_module(f"harness.ranks.{name}")
