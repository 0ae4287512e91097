"""Every setting of an experiment file, with its type, its bounds and its default.

The options of settings such as `optimizer` are declared in the package `choices`.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BeforeValidator, Field, InstanceOf, StrictInt

from harness.experiment.choices.base import Choice, Section
from harness.experiment.choices.models import CNN, GPT, MLP, ResNet20
from harness.experiment.choices.optimizers import Optimizer, optimizer_options
from harness.experiment.choices.partitions import NoPartition, PartitionChoice
from harness.experiment.choices.schedules import Schedule
from harness.experiment.choices.speeds import EmulatedLink, NoCompute, NoLink, PacedCompute
from harness.experiment.choices.strategies import DDP, STRATEGIES, BuiltInStrategy, Counterpart
from harness.experiment.choices.tasks import (
    ClassificationTask,
    LanguageModelTask,
    NoTarget,
    RegressionTask,
    Target,
)
from harness.experiment.choices.user_code import (
    AlgorithmFile,
    DatasetFile,
    ModelFile,
    StrategyFile,
    TaskFile,
    UserFile,
)
from harness.experiment.choices.values import (
    AnyCase,
    Count,
    Flag,
    Integer,
    Real,
    as_list,
    as_scalar,
    either,
    folded,
)
from impl.distributed.comm.rendezvous import TRANSPORTS
from impl.distributed.world import ALGORITHMS

_MAX_WORKERS = 1024
_TIMELINE_STEPS = 4


def _parse_timeline(value: Any) -> Any:
    """Turn `timeline: true` into the default number of steps, and `false` into None."""
    word = str(value).lower()
    if word in ("true", "yes", "on"):
        return _TIMELINE_STEPS
    return None if word in ("false", "no", "off") else value


def _as_set(value: Any) -> Any:
    """Read names in any order and letter case as a sorted list, and `none` as an empty one."""
    return sorted({str(folded(each)) for each in as_list(value) or ()} - {"none"})


PoolSize = Annotated[
    Integer, Field(ge=1, le=_MAX_WORKERS, description=f"a whole number, 1 to {_MAX_WORKERS}")
]
_Transport = Literal[*TRANSPORTS]  # type: ignore[valid-type]
_Algorithm = Literal[*ALGORITHMS]  # type: ignore[valid-type]


def _list_options(setting: str, choices: Iterable[type[Choice]]) -> Iterator[str]:
    """Yield the full names of the options of `choices` whose value is a list."""
    for choice in choices:
        for name, field in choice.model_fields.items():
            if get_origin(field.annotation) is tuple:
                yield f"{setting}.{name}"
        for name in optimizer_options(choice):
            yield from _list_options(f"{setting}.{name}", get_args(Optimizer))


def _by_name(choices: Any) -> dict[str, type[Choice]]:
    """Index a union of choices by the one name that each accepts."""
    return {get_args(kind.model_fields["name"].annotation)[0]: kind for kind in get_args(choices)}


# For each setting that has options, its choices by name.
CHOICES: dict[str, Mapping[str, type[Choice]]] = {
    "task": _by_name(ClassificationTask | RegressionTask | LanguageModelTask),
    "model": _by_name(MLP | CNN | ResNet20 | GPT),
    "optimizer": _by_name(Optimizer),
    "lr_schedule": _by_name(Schedule),
    "strategy": STRATEGIES,
    "partition": _by_name(PartitionChoice),
    "link": _by_name(NoLink | EmulatedLink),
    "compute": _by_name(NoCompute | PacedCompute),
    "target": _by_name(NoTarget | Target),
}
# These settings need no name, since giving any option selects this choice.
IMPLIED_NAMES = {"link": "emulated", "compute": "paced", "target": "reach"}
# The settings that can name a user's code, each with its choice and an example of what it names.
USER_CODE: dict[str, tuple[type[UserFile], str]] = {
    "dataset": (DatasetFile, "function"),
    "task": (TaskFile, "Class"),
    "model": (ModelFile, "build"),
    "algorithm": (AlgorithmFile, "function"),
    "strategy": (StrategyFile, "Class"),
}
# For these settings and options, such as `model.hidden`, a list is one value and not a sweep.
LIST_OPTIONS = {
    "augment",
    *(x for key in CHOICES for x in _list_options(key, CHOICES[key].values())),
}


class Settings(Section):
    """The settings of one run. Any of them can be an axis of the sweep."""

    framework: Annotated[Literal["impl", "torch"], AnyCase] = Field(description="impl or torch")
    dataset: str
    label: StrictInt | str | None = Field(None, description="a column's name, or its position")
    task: ClassificationTask | RegressionTask | LanguageModelTask | TaskFile = ClassificationTask(
        name="classification"
    )
    validation: Real | None = Field(
        None, gt=0, lt=1, description="none, or a share between 0 and 1, such as 0.1"
    )
    augment: Annotated[tuple[Literal["crop", "flip"], ...], BeforeValidator(_as_set)] = Field(
        (), description="none, crop, flip or [crop, flip]"
    )
    partition: PartitionChoice = NoPartition(name="none")
    model: MLP | CNN | ResNet20 | GPT | ModelFile
    optimizer: Optimizer
    lr_schedule: Schedule
    max_grad_norm: Real | None = Field(None, gt=0, description="none, or a number above 0")
    epochs: Count = 3
    steps: Count | None = Field(None, description="none, or a whole number, 1 or more")
    evaluate_every: Count | None = Field(None, description="epoch, or a number of steps, 1 or more")
    target: NoTarget | Target = NoTarget(name="none")
    target_accuracy: Real | None = Field(
        None, gt=0, le=1, description="none, or a fraction above 0 and up to 1, such as 0.95"
    )
    device: Annotated[Literal["cpu", "cuda"], AnyCase] = Field("cpu", description="cpu or cuda")
    workers: PoolSize = 1
    batch_size: Count = 64
    seed: Integer = Field(0, ge=0, description="a whole number, 0 or more")
    threads: PoolSize = 1
    train_samples: Count = Field(description="all, or a whole number, 1 or more")
    compile: Flag = True
    torch_compile: Flag = False
    torch_backend: Annotated[Literal["gloo", "rankwise"], AnyCase] = Field(
        "gloo", description="gloo or rankwise"
    )
    transport: Annotated[_Transport, AnyCase] = Field("auto", description=either(TRANSPORTS))
    algorithm: Annotated[_Algorithm | InstanceOf[AlgorithmFile], AnyCase] = Field(
        "auto", description=either([*ALGORITHMS, "FILE.py:function"])
    )
    strategy: BuiltInStrategy | StrategyFile | Counterpart = DDP
    link: NoLink | EmulatedLink = NoLink(name="none")
    compute: NoCompute | PacedCompute = NoCompute(name="none")
    timeline: Annotated[Count | None, BeforeValidator(_parse_timeline)] = Field(
        None, le=1000, description="true, false, or a number of steps up to 1000"
    )
    shards: Count | None = Field(None, le=4096, description="none, or a whole number, 1 to 4096")
    checkpoint_every: Count | None = Field(
        None, description="epoch, or a number of steps, 1 or more"
    )

    @property
    def data_name(self) -> str:
        """The name of the run's prepared data: `dataset`, with the settings that change it."""
        deciding = {"label": self.label, **self.task.columns("task"), "validation": self.validation}
        usual = ("task", "classification")
        words = [f"{k}={x}" for k, x in deciding.items() if x is not None and (k, x) != usual]
        return f"{self.dataset} ({' '.join(words)})" if words else self.dataset

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch, counting a short last one."""
        return -(-self.train_samples // self.batch_size)

    @property
    def total_steps(self) -> int:
        """The number of steps in the run, which is `steps` if that is given."""
        return self.steps or self.epochs * self.steps_per_epoch

    @property
    def total_epochs(self) -> int:
        """The number of epochs that the run begins. With `steps`, the last may be cut short."""
        return -(-self.total_steps // self.steps_per_epoch)

    def files(self) -> list[UserFile]:
        """List the user's Python files that the run needs."""
        return [value for _, value in self if isinstance(value, UserFile)]

    @property
    def is_simulated(self) -> bool:
        """Whether the ranks take turns in one worker, on virtual clocks."""
        return bool(self.transport == "simulated")

    @property
    def has_torch_model(self) -> bool:
        """Whether the model is for torch alone, so that torch computes our runs too."""
        return isinstance(self.model, ModelFile) and self.model.is_torch

    @property
    def computed_by(self) -> str:
        """The framework that computes the run's passes and updates."""
        return "torch" if self.has_torch_model else self.framework

    @property
    def is_torch_over_ours(self) -> bool:
        """Whether torch's ranks exchange their tensors through our backend."""
        return self.framework == "torch" and self.torch_backend == "rankwise" and self.workers > 1

    def reference(self) -> "Settings":
        """Return the settings of the same training under torch's eager DDP over gloo."""
        return self._with_defaults(
            *OURS_ONLY, *THEIRS_ONLY, *COOPERATION, "link", "compute", framework="torch"
        )

    def undelayed(self) -> "Settings":
        """Return these settings without those that change only the times, or record them."""
        return self._with_defaults("link", "compute", "timeline")

    def plain(self) -> "Settings":
        """Return these settings with the strategy ddp."""
        return self._with_defaults("strategy")

    def in_effect(self) -> "Settings":
        """Reset the settings that do not apply to this run, so that equivalent runs are equal.

        Only our backend can take torch across an emulated link, whatever `torch_backend` says.
        Nothing slows torch's compute, and its runs say so, lest they be paired with slowed ones.
        """
        is_slowed = isinstance(self.link, EmulatedLink)
        chosen = self._with_defaults(torch_backend="rankwise") if is_slowed else self
        is_paced = self.framework == "impl" and any(self.compute.options().values())
        return chosen._with_defaults(*chosen._unsupported(), *["compute"] * (not is_paced))

    def _unsupported(self) -> tuple[str, ...]:
        """Name the settings that do not apply to this run's framework and backend."""
        if self.framework == "impl":
            return THEIRS_ONLY
        return OURS_ONLY + (("transport", "algorithm") if self.torch_backend == "gloo" else ())

    def _with_defaults(self, *names: str, **others: Any) -> "Settings":
        """Return a copy with the settings `names` at their defaults, and `others` as given."""
        defaults = {name: Settings.model_fields[name].default for name in names}
        return self.model_copy(update=defaults | others)

    def columns(self) -> dict[str, Any]:
        """Flatten the settings into result columns. Those that do not apply are None."""
        columns: dict[str, Any] = {}
        unsupported = self._unsupported()
        for name, value in self:
            if name in unsupported or (name == "epochs" and self.steps):
                columns[name] = None
            elif isinstance(value, Choice):
                columns |= value.columns(name)
            else:
                columns[name] = UNSET.get(name) if value in (None, ()) else as_scalar(value)
        return columns


# The settings that only `impl` has, and those that only torch has.
OURS_ONLY = ("compile", "timeline", "shards", "checkpoint_every")
THEIRS_ONLY = ("torch_compile", "torch_backend")
# The settings that say how the ranks work together. Torch follows ours in them where it can.
COOPERATION = ("transport", "algorithm", "strategy")
# How files and results spell None, for each setting that can be None.
UNSET = {
    **dict.fromkeys(("validation", "augment", "max_grad_norm", "steps"), "none"),
    **dict.fromkeys(("timeline", "shards"), "none"),
    **dict.fromkeys(("evaluate_every", "checkpoint_every"), "epoch"),
    "label": "auto",
}


_LOCAL_LIMIT = max(64, os.cpu_count() or 1)


class Local(Section):
    """The limits on the workers and threads that a sweep may start on this machine."""

    workers: Count = Field(
        1,
        le=_LOCAL_LIMIT,
        description=f"a whole number, 1 to {_LOCAL_LIMIT}, or --scheduler for a cluster with more, "
        "or transport: simulated",
    )
    threads: Count = Field(1, le=_LOCAL_LIMIT, description=f"a whole number, 1 to {_LOCAL_LIMIT}")


class Simulated(Section):
    """The limits on a simulated run. That on its workers is checked with their memory."""

    workers: Count = 1
    threads: Count = Field(1, le=1, description="1, since a simulated rank has one thread's clock")


class Overall(Section):
    """The settings of the experiment as a whole, which cannot be swept."""

    name: str = Field(
        pattern=r"^[^./\\\x00-\x1f\x7f][^/\\\x00-\x1f\x7f]*$",
        max_length=60,
        description="a folder name of up to 60 characters, with no slash and no leading dot",
    )
    repeats: Count = 1
