"""Validating located values as settings, and saying in one line what is wrong with them."""

import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from harness.experiment.building import build_strategy
from harness.experiment.choices.base import Choice, Section
from harness.experiment.choices.optimizers import optimizer_options
from harness.experiment.choices.speeds import EmulatedLink, PacedCompute
from harness.experiment.choices.tasks import Target, target_of
from harness.experiment.choices.user_code import AlgorithmFile, UserClass
from harness.experiment.choices.values import either, folded
from harness.experiment.datasets import Datasets, dataset_name
from harness.experiment.located import Located, quoted
from harness.experiment.settings import (
    CHOICES,
    IMPLIED_NAMES,
    LIST_OPTIONS,
    UNSET,
    USER_CODE,
    Settings,
    Simulated,
)
from harness.experiment.sources import Sources, names_code
from harness.experiment.trials import Trials
from harness.tasks.base import Direction
from harness.tasks.data import TaskData
from impl.parallel.base import takes_any_samples

S = TypeVar("S", bound=Section)

# Each pair of settings says the same thing in two ways, so a run can have only one of them.
ALTERNATIVES = (("steps", "epochs"), ("target", "target_accuracy"))
_TRIED_RANKS = 16  # An algorithm is tried on real threads, so on no more for a simulated run.
_EXAMPLES = {
    "link": "a link such as {mbit_per_s: 100, latency_ms: 1}",
    "compute": "times such as {step_ms: 20, jitter: 0.1, slow: {3: 2.0}}",
    "target": "a target such as {metric: loss, value: 2.0}",
}


def validate_settings(
    values: Mapping[str, Located], sources: Sources, datasets: Datasets, trials: Trials
) -> Settings:
    """Validate one cell of the sweep, and try its data, model and strategy, or raise InputError.

    `values` has the settings by name, and options that are set singly under keys like
    `optimizer.lr`. The result has only the settings that take effect in its framework.
    """
    plain = {name: value for name, value in values.items() if "." not in name}
    for name in CHOICES:
        plain[name] = Located(_choice(name, values, sources), values[name].where)
    algorithm = values["algorithm"]
    if names_code(algorithm.value):
        plain["algorithm"] = Located(sources.user_code("algorithm", algorithm), algorithm.where)
    if "label" in plain and type(plain["label"].value) in (bool, float):
        plain["label"] = plain["label"].as_written()
    for name, word in (UNSET | {"target_accuracy": "none"}).items():
        if name in plain and folded(plain[name].value) == word:
            del plain[name]
    count = values["train_samples"]
    wants_all = folded(count.value) in ("all", None)
    # The data is read last, since that takes time and any other fault can be told at once.
    plain["dataset"] = Located("", values["dataset"].where)
    plain["train_samples"] = Located(1, count.where) if wants_all else count
    own_limits = Simulated.model_fields if is_simulated(values) else {}
    sizes = {name: plain.pop(name) for name in own_limits if name in plain}
    given = validate(Simulated, sizes).model_dump(exclude_unset=True)
    settings = validate(Settings, plain).model_copy(update=given)
    if settings.steps and "epochs" in plain:
        raise values["steps"].error(f"epochs is also set, at {plain['epochs'].where}. Keep one.")
    if settings.target_accuracy and isinstance(settings.target, Target):
        raise plain["target_accuracy"].error("target is also set. Keep one of them.")
    _check_simulation(settings, values)
    if settings.transport == "nccl":
        _check_nccl(settings, values["transport"])
    if settings.algorithm == "direct" and settings.transport not in ("auto", "shm"):
        raise algorithm.error(
            f"algorithm direct needs the transport shm, not {settings.transport}. "
            "Give auto, which is direct on shm."
        )
    if settings.shards and settings.algorithm != "auto":
        raise algorithm.error("shards are added in their own order, by no algorithm. Give auto.")
    if settings.algorithm == "direct" and isinstance(settings.link, EmulatedLink):
        raise algorithm.error("algorithm direct would bypass the link. Give auto.")
    if isinstance(settings.algorithm, AlgorithmFile):
        workers = min(settings.workers, _TRIED_RANKS) if settings.is_simulated else settings.workers
        trials.try_algorithm(settings.algorithm, workers, algorithm.where)

    settings = settings.model_copy(update={"dataset": dataset_name(values["dataset"])})
    data = datasets.load(settings, values)
    if settings.train_samples > (available := data.train_samples):
        name = quoted(settings.dataset)
        raise count.refusal(
            "train_samples", f"Give all, or at most the {available} that {name} has for training"
        )
    if wants_all:
        settings = settings.model_copy(update={"train_samples": available})
    if data.on_cluster:
        _check_on_cluster(settings, wants_all, values)
    if settings.augment and not (len(data.input_shape) == 3 and data.train.labels.ndim <= 2):
        raise values["augment"].error(
            "augment needs images (C, H, W) whose labels are no images, not samples of shape "
            f"{data.input_shape} with labels of shape {data.train.labels.shape[1:]}. Give none."
        )
    settings = trials.with_model_kind(settings, data, values["model"].where)
    metrics = trials.try_task(settings, data, values["task"].where)
    _check_target(settings, metrics, plain.get("target_accuracy", values["target"]))
    trials.try_model(settings, data, values)
    trials.try_optimizer(settings, data, values["model"].where)
    if settings.framework == "impl":
        if settings.has_torch_model:
            trials.try_bridge(settings, data, values)
        where = values["shards" if settings.shards else "strategy"].where
        trials.try_strategy(settings, data, where)
        _check_own_samples(settings, data, values["strategy"])
        if settings.is_simulated:
            trials.try_room(settings, data, values.get("workers", values["transport"]).where)
    else:
        settings = trials.with_counterpart(settings.in_effect(), data)
        trials.try_partition(settings.plain(), data, values["partition"].where)
    trials.try_partition(settings, data, values["partition"].where)
    return settings.in_effect()


def is_simulated(values: Mapping[str, Located]) -> bool:
    """Say whether a cell that is yet to be validated asks for simulated ranks."""
    return "transport" in values and folded(values["transport"].value) == "simulated"


def _check_simulation(settings: Settings, values: Mapping[str, Located]) -> None:
    """Raise InputError for what a simulation cannot do, or for what only a simulation can."""
    if settings.is_simulated:
        if settings.device != "cpu":
            raise values["device"].error(
                "simulated ranks run on the CPU. Give device: cpu, and a GPU's time for a step as "
                "compute.step_ms."
            )
        return
    compute, link = settings.compute, settings.link
    virtual = {
        "compute.step_ms": isinstance(compute, PacedCompute) and compute.step_ms,
        "compute.sample_ms": isinstance(compute, PacedCompute) and compute.sample_ms,
        "link.ranks_per_host": isinstance(link, EmulatedLink) and link.ranks_per_host > 1,
    }
    if name := next(filter(virtual.get, virtual), None):
        raise values.get(name, values[name.partition(".")[0]]).error(
            f"{name} needs the transport simulated, not {settings.transport}. Give transport: "
            "simulated, or leave it out."
        )


def _check_own_samples(settings: Settings, data: TaskData, strategy: Located) -> None:
    """Raise InputError if each rank has its own samples, and the strategy cannot keep to those."""
    has_own = data.on_cluster or settings.partition.name != "none"
    if has_own and takes_any_samples(build_strategy(settings)):
        remedy = "data in memory" if data.on_cluster else "partition: none"
        raise strategy.error(
            f"{settings.strategy.name} gives any worker any samples, so no rank can keep its own. "
            f"Give {remedy}, or another strategy."
        )


def _check_on_cluster(settings: Settings, wants_all: bool, values: Mapping[str, Located]) -> None:
    """Raise InputError for a setting that needs every rank to have all the samples."""
    needs_all = {
        "train_samples": not wants_all,
        "augment": settings.augment,
        "shards": settings.shards,
        "partition": settings.partition.name != "none",
    }
    if name := next(filter(needs_all.get, needs_all), None):
        raise values[name].error(
            f"{name} needs data in memory, but {quoted(settings.dataset)} stays on the workers in "
            "parts. Remove that setting."
        )


def _check_target(
    settings: Settings, metrics: Mapping[str, Direction | None], given: Located
) -> None:
    """Raise InputError unless the task has the target's metric, and says which way is better."""
    if not (target := target_of(settings.columns())):
        return
    if target.metric not in metrics:
        setting = "target_accuracy" if settings.target_accuracy else "target"
        raise given.error(
            f"the task has no metric {quoted(target.metric)}, only {', '.join(metrics)}. "
            f"Give {setting}: none, or {_EXAMPLES['target']}."
        )
    if not metrics[target.metric]:
        raise given.error(
            f"the task does not say which way {target.metric} improves. Give its class the "
            f'attribute better = {{"{target.metric}": "higher"}}, or "lower".'
        )
    if target.metric == "accuracy" and not 0 < target.value <= 1:
        raise given.error("an accuracy is a fraction above 0 and up to 1. Give one such as 0.95.")


def _check_nccl(settings: Settings, transport: Located) -> None:
    """Raise InputError if the transport nccl conflicts with the device, algorithm or link."""
    if settings.device != "cuda":
        problem = "needs the device cuda. Give auto, which is nccl where each rank has a GPU"
    elif settings.algorithm != "auto":
        problem = "has its own all-reduce. Give the algorithm auto, or another transport"
    elif isinstance(settings.link, EmulatedLink):
        problem = "would bypass the link. Give auto"
    else:
        return
    raise transport.error(f"transport nccl {problem}.")


def _choice(name: str, values: Mapping[str, Located], sources: Sources, family: str = "") -> Choice:
    """Validate the setting `name` and its options as a `Choice`.

    `family` is the key in `CHOICES` to choose from, if that is not `name`: `strategy.outer` chooses
    an "optimizer".
    """
    given, kinds = values[name], CHOICES[family or name]
    options = dict(given.value) if isinstance(given.value, dict) else {"name": given}
    for key, value in values.items():
        if key.startswith(f"{name}."):
            options[key.removeprefix(f"{name}.")] = value
    user_code = [f"FILE.py:{USER_CODE[name][1]}"] if name in USER_CODE else []
    remedy = f"Give {either([*kinds, *user_code])}"
    if name in IMPLIED_NAMES:
        remedy = f"Give none, or {_EXAMPLES[name]}"
        is_unnamed = "name" not in options or folded(options["name"].value) in ("none", None)
        if is_unnamed and options.keys() != {"name"}:
            options["name"] = Located(IMPLIED_NAMES[name], given.where)
    if "name" not in options:
        refuse_unknown(options, {o for kind in kinds.values() for o in kind.model_fields}, name)
        raise given.error(f"{name} has no name. {remedy}, as in {{name: ...}}.")
    kind = "none" if options["name"].value is None else folded(options["name"].value)
    if user_code and names_code(options["name"].value):
        return _user_choice(name, options, sources)
    if not isinstance(kind, str) or kind not in kinds:
        raise options["name"].refusal(name, remedy)
    options["name"] = Located(kind, given.where)
    if kind == "none" and (option := next((each for each in options if each != "name"), None)):
        noun, example = (
            ("partition", "dirichlet") if name == "partition" else ("schedule", "constant")
        )
        raise options[option].error(
            f"{quoted(option)} needs a {noun}. Give {name} too, such as {example}."
        )
    for option, field in kinds[kind].model_fields.items():
        unset = kinds[kind].unset, None
        if field.default is None and option in options and folded(options[option].value) in unset:
            del options[option]
    for option in optimizer_options(kinds[kind]):
        options = _with_optimizer(option, options, sources)
    refuse_unknown(options, kinds[kind].model_fields, name if name in IMPLIED_NAMES else kind)
    return validate(kinds[kind], options, f"{name}.")


def _with_optimizer(name: str, options: dict[str, Located], sources: Sources) -> dict[str, Located]:
    """Fold an option such as `outer`, with keys such as `outer.lr`, into one optimiser choice."""
    nested = {key: value for key, value in options.items() if key.partition(".")[0] == name}
    if not nested:
        return options
    if name not in nested:
        key, value = next(iter(nested.items()))
        raise value.error(f"{quoted(key)} needs an {name} optimiser, such as {name}: sgd.")
    values = {f"strategy.{key}": value for key, value in nested.items()}
    choice = Located(_choice(f"strategy.{name}", values, sources, "optimizer"), nested[name].where)
    return {key: value for key, value in options.items() if key not in nested} | {name: choice}


def _user_choice(setting: str, options: dict[str, Located], sources: Sources) -> Choice:
    """Make the choice for a user's code. Only a class has options, which it checks later."""
    if not issubclass(USER_CODE[setting][0], UserClass):
        refuse_unknown(options, ["name"], setting)
        return sources.user_code(setting, options["name"])
    file = sources.user_code(setting, options.pop("name"))
    for name, value in options.items():
        if not name.isidentifier():
            raise value.error(f"{quoted(name)} cannot be an argument of a class.")
        if sources.stands_for_object(value.plain()):
            raise value.error(
                f"the option {quoted(name)} cannot be a function or a class. Give a plain value, "
                "or a subclass that uses it."
            )
    arguments = json.dumps({name: value.plain() for name, value in sorted(options.items())})
    return file.model_copy(update={"arguments": arguments})


def validate(section: type[S], values: Mapping[str, Located], prefix: str = "") -> S:
    """Validate values as a `section`, or raise InputError for the first fault, with its remedy.

    `prefix` goes before a key in the message, as in "optimizer.".
    """
    try:
        return section.model_validate({name: value.plain() for name, value in values.items()})
    except ValidationError as invalid:
        error: Any = invalid.errors()[0]
    if not error["loc"]:  # The fault is in a combination of options, not in one.
        raise values["name"].error(str(error["ctx"]["error"]))
    name = error["loc"][0]
    key, remedy = f"{prefix}{name}", f"Give {section.model_fields[name].description}"
    if not (given := values.get(name)):
        first = next(iter(values.values()))  # A missing value has no location of its own.
        raise first.error(f"{key} is missing. {remedy}.")
    if prefix and isinstance(given.value, list) and key not in LIST_OPTIONS:
        remedy += f', or list the values under sweep as "{key}"'
    raise given.refusal(key, remedy)


def refuse_unknown(values: Mapping[str, Located], known: Iterable[str], owner: str = "") -> None:
    """Raise InputError for the first key that is not `known`, suggesting any close one.

    `owner` names the choice whose options these are, and is empty for top-level settings.
    """
    known = sorted(known)
    for name, value in values.items():
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
            noun = f"{owner} option" if owner else "setting"
            remedy = f"Use one of {', '.join(known)}." if known != ["name"] else "It has none."
            remedy = f'Did you mean "{close[0]}"?' if close else remedy
            raise value.error(f"unknown {noun} {quoted(name)}. {remedy}")
