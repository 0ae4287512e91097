"""Reading an experiment file and its `--set` flags into the list of settings to run.

Each setting is held as an axis: a list of alternatives, mostly of length one. The sweep is the
product of the axes, less the combinations that `exclude` names. Each combination is called a cell.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.experiment.bundled import bundled_experiments
from harness.experiment.choices.speeds import PacedCompute
from harness.experiment.choices.values import folded
from harness.experiment.datasets import Datasets
from harness.experiment.exclusions import check_exclusions, is_excluded
from harness.experiment.flags import parse_flag
from harness.experiment.labels import Columns, as_asked
from harness.experiment.located import Located, parse, quoted
from harness.experiment.objects import Objects
from harness.experiment.questions import baseline_columns, tuned_axes
from harness.experiment.settings import (
    CHOICES,
    IMPLIED_NAMES,
    LIST_OPTIONS,
    Local,
    Overall,
    Settings,
)
from harness.experiment.sources import Sources
from harness.experiment.trials import Trials
from harness.experiment.validation import (
    ALTERNATIVES,
    is_simulated,
    refuse_unknown,
    validate,
    validate_settings,
)
from harness.tasks.base import Direction
from harness.tasks.data import TaskData
from impl.train.cluster_data.feeder import Feeder

MAX_RUNS = 10_000
_MAX_FILE_BYTES = 64_000

_DEFAULTS = """
dataset: mnist
train_samples: all
task: classification
model: mlp
lr_schedule: none
algorithm: auto
strategy: ddp
link: none
compute: none
partition: none
target: none
tune: none
baseline: none
optimizer: {name: sgd, lr: 0.01, momentum: 0.9}
sweep: {framework: [impl, torch]}
exclude: []
"""

_NEVER_SWEPT = (*Overall.model_fields, "sweep", "exclude", "tune", "baseline")
_DICT = "the experiment"  # what messages call settings that were given as a dict

Axes = dict[str, list[Located]]


@dataclass(frozen=True)
class Experiment:
    """A validated experiment.

    Attributes:
        name: The name of the experiment, and of its results folder.
        repeats: How many times each cell is run.
        cells: The distinct combinations of settings, in the order of the sweep.
        datasets: The prepared data sets, by `Settings.data_name`.
        metrics: The metrics of all its tasks and then the loss, each with the way it improves.
        tune: The axes of which the report keeps the best value.
        baseline: The columns of the settings that the report compares the others with, if given.
        wants_torch: Whether the sweep asks for torch. Simulated cells get no torch run from that,
            but only a parity check.
        feeder: What serves the data sets that stay on the cluster, if there are any.
    """

    name: str
    repeats: int
    cells: tuple[Settings, ...]
    datasets: dict[str, TaskData] = field(compare=False)
    metrics: Mapping[str, Direction | None]
    tune: tuple[str, ...]
    baseline: Columns
    wants_torch: bool
    feeder: Feeder | None = field(default=None, compare=False)

    @property
    def default_folder(self) -> Path:
        """The folder for the results, unless the command names another."""
        return Path("results", self.name)


def read_experiment(
    source: Path | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    connect: Callable[[], Any] | None = None,
    objects: Objects | None = None,
) -> Experiment:
    """Read and validate an experiment, or raise InputError with the fault's location and a remedy.

    Args:
        source: An experiment file, the name of a bundled experiment, or the settings themselves.
        overrides: Texts of the form `KEY=VALUE`. Each replaces what the file says about that key.
        connect: Returns the client of the cluster to run on. It is called only if the data lies
            there. Without it, workers will be started on this machine, which limits their number.
        objects: The functions and classes that `overrides` name.
    """
    objects = Objects() if objects is None else objects
    if isinstance(source, Mapping):
        origin, name, folder = _DICT, "experiment", None
        given = parse(objects.as_yaml(dict(source)), lambda _: _DICT)
    else:
        path = source if source.is_file() else bundled_experiments().get(str(source), source)
        origin, name, folder, given = str(path), path.stem, path.parent, _read(path)
    axes = {"name": [Located(name, f"{origin}:1")]}
    axes |= _axes_of(parse(_DEFAULTS, lambda _: origin)) | _axes_of(given)
    check_exclusions(in_file := axes["exclude"][0], axes)
    for override in overrides:
        _override(axes, override)
    exclusions, tune, baseline = (axes.pop(key)[0] for key in ("exclude", "tune", "baseline"))
    # The file's rules are not checked again, since a flag may have removed the values they name.
    if exclusions is not in_file:
        check_exclusions(exclusions, axes)

    axes["name"] = [axes["name"][0].as_written()]
    unswept = {key: axes.pop(key)[0] for key in Overall.model_fields if key in axes}
    overall = validate(Overall, unswept)
    runs = math.prod(map(len, axes.values())) * overall.repeats
    if runs > MAX_RUNS:
        raise InputError(origin, f"that is {runs} runs. Sweep {MAX_RUNS} or fewer at a time.")
    product = (dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values()))
    if not (asked := [values for values in product if not is_excluded(values, exclusions)]):
        raise exclusions.error("exclude leaves no run. Give --set 'exclude=[]'.")
    for values in (x for x in asked if connect is None and not is_simulated(x)):
        validate(Local, {key: values[key] for key in Local.model_fields if key in values})
    sources = Sources(folder, objects)
    datasets, trials = Datasets(sources, connect), Trials(is_local=connect is None)
    cells = {
        validate_settings(values, sources, datasets, trials): values for values in _possible(asked)
    }
    _check_slow_ranks(cells)
    distinct = dict.fromkeys(_with_plain_ddp(list(cells)))
    if all(cell.framework == "torch" for cell in distinct):  # Otherwise, the report says this.
        for replacement in trials.replacements():
            print(f"Warning: torch runs {replacement}.", file=sys.stderr)
    columns = [cell.columns() for cell in distinct]
    return Experiment(
        overall.name,
        overall.repeats,
        tuple(distinct),
        datasets.prepared,
        trials.metrics(),
        tuned_axes(tune, as_asked(columns), bool(overrides) and not tune.is_from_flag),
        baseline_columns(baseline, columns, bool(overrides) and not baseline.is_from_flag),
        any(map(_is_torch, asked)),
        datasets.feeder,
    )


def _is_torch(values: Mapping[str, Located]) -> bool:
    return bool(folded(values["framework"].value) == "torch")


def _possible(asked: list[dict[str, Located]]) -> list[dict[str, Located]]:
    """Leave out torch's side of the simulated cells, or raise InputError if there is no other."""
    if all(map(_is_torch, asked)) and (simulated := next(filter(is_simulated, asked), None)):
        raise simulated["transport"].error(
            "torch cannot run on simulated ranks. Give framework: impl, or another transport."
        )
    return [values for values in asked if not (_is_torch(values) and is_simulated(values))]


def _check_slow_ranks(cells: Mapping[Settings, Mapping[str, Located]]) -> None:
    """Raise InputError for a slow rank that no run has. Some runs of a sweep may well lack it."""
    for compute in dict.fromkeys(cell.compute for cell in cells):
        largest = max((x for x in cells if x.compute == compute), key=lambda cell: cell.workers)
        slow = dict(compute.slow) if isinstance(compute, PacedCompute) else {}
        if (last := max(slow, default=0)) >= largest.workers:
            values = cells[largest]
            raise values.get("compute.slow", values["compute"]).error(
                f"compute.slow names rank {last}, but the largest run has only ranks 0 to "
                f"{largest.workers - 1}. Give a lower rank, or more workers."
            )


def _with_plain_ddp(cells: list[Settings]) -> Iterator[Settings]:
    """Yield the cells. In a comparison with ours, torch also runs DDP beside each counterpart.

    A speed-up over a counterpart could otherwise hide that torch's plain DDP is the faster.
    """
    has_ours = any(cell.framework == "impl" for cell in cells)
    for cell in cells:
        if has_ours and cell.framework == "torch":
            yield cell.plain()
        yield cell


def _read(path: Path) -> Located:
    """Parse an experiment file, or raise InputError if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        names = ", ".join(bundled_experiments())
        raise InputError(
            str(path), f"{error.strerror}. Give an experiment file, or one of {names}."
        ) from None
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(
            str(path), f"larger than {_MAX_FILE_BYTES} bytes. Give an experiment file."
        )
    return parse(content, lambda line: f"{path}:{line}")


def _axes_of(source: Located) -> Axes:
    """Turn a parsed file into axes: one value for a fixed setting, and a list for a swept one."""
    fixed = dict(_mapping(source, "the file", "epochs: 3"))
    sweep = fixed.pop("sweep", Located(None, source.where))
    swept = {} if sweep.value is None else _mapping(sweep, "sweep", "workers: [1, 2]")
    _refuse_unknown_keys(fixed | swept)
    for key, given in fixed.items():
        if isinstance(given.value, list) and key not in (*LIST_OPTIONS, *_NEVER_SWEPT):
            raise given.error(f"{key} cannot be a list here. Move it under sweep.")
        if key in swept:
            raise _set_twice(key, swept[key], given)
    # An option may be set both singly and in its choice's mapping only if the single one is swept
    # and the mapping is fixed. The sweep then wins.
    for key, given in (fixed | swept).items():
        name, _, option = key.partition(".")
        parent = (fixed | swept if key in fixed else swept).get(name)
        for choice in parent.listed() if parent else ():
            if isinstance(choice.value, dict) and option in choice.value:
                raise _set_twice(key, given, choice.value[option])
    axes = {key: [given] for key, given in fixed.items()}
    for key, given in swept.items():
        if key in _NEVER_SWEPT:
            raise given.error(f"{key} cannot be swept. Give one value, outside sweep.")
        axes[key] = given.listed()
        if not axes[key]:
            raise given.error(f"{key} has nothing to sweep. List at least one value.")
        if key in LIST_OPTIONS:
            _refuse_flat_list(key, given)
    return axes


def _set_twice(key: str, second: Located, first: Located) -> InputError:
    """Make the error for a key that is set in two locations."""
    return second.error(f"{quoted(key)} is also set at {first.where}. Keep one of them.")


def _refuse_flat_list(key: str, swept: Located) -> None:
    """Raise InputError if a swept list option is ambiguous: `[8, 4]` may be one value or two."""
    values = swept.plain() if isinstance(swept.value, list) else []
    if len(values) > 1 and not any(isinstance(x, list) or x in (None, "none") for x in values):
        raise swept.error(
            f"{key} under sweep could be one value or {len(values)}. Write {quoted([values])} for "
            "one, or a list for each."
        )


def _override(axes: Axes, override: str) -> None:
    """Apply one `--set KEY=VALUE` flag to the axes, in place. A list as the value is swept.

    If the flag replaces a choice such as `optimizer`, the options that were set apart from it, such
    as `optimizer.lr`, are dropped where the flag gives them anew, or where they come from the file
    and do not suit the new choice.
    """
    where = f"--set {quoted(override)}"
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(where, "no value. Write KEY=VALUE, as in epochs=1 or 'workers=[1, 2]'.")
    key, given = key.strip(), parse_flag(text, where)
    entry = {key.removeprefix("sweep."): given}
    is_axis = isinstance(given.value, list) and key not in (*LIST_OPTIONS, "exclude", "tune")
    if key.startswith("sweep.") or is_axis:
        entry = {"sweep": Located(entry, where)}
    name = key.removeprefix("sweep.")
    for other in [each for each in axes if each.startswith(f"{name}.")]:
        option, is_flag = other.removeprefix(f"{name}."), axes[other][0].is_from_flag
        for choice in (each.plain() for each in given.listed()):
            is_replaced = isinstance(choice, dict) and option in choice
            if is_replaced or not (is_flag or _has_option(name, choice, option)):
                axes.pop(other, None)
    if folded(given.value) not in ("none", None):
        _drop_alternative(axes, name.partition(".")[0])
    axes.update(_axes_of(Located(entry, where)))


def _drop_alternative(axes: Axes, setting: str) -> None:
    """Remove the file's alternative to a flag's setting, such as its `epochs` for `steps`."""
    others = {x for pair in ALTERNATIVES if setting in pair for x in pair} - {setting}
    for key in [key for key in axes if key.partition(".")[0] in others]:
        if not (first := axes[key][0]).is_from_flag:
            del axes[key]
            if key in CHOICES:
                axes[key] = [Located("none", first.where)]


def _has_option(setting: str, choice: object, option: str) -> bool:
    """Tell whether an option from the file carries over to the choice that a flag gives.

    It does if that choice has an option of the name. A strategy's options never carry over.
    """
    name = choice.get("name", IMPLIED_NAMES.get(setting)) if isinstance(choice, dict) else choice
    kind = CHOICES.get(setting, {}).get(str(name).lower())
    return setting != "strategy" and kind is not None and option in kind.model_fields


def _mapping(given: Located, what: str, example: str) -> dict[str, Located]:
    """Return the entries of a mapping, or raise InputError with `example` if it is none."""
    if not isinstance(given.value, dict):
        raise given.refusal(what, f'Give lines such as "{example}"')
    return given.value


def _refuse_unknown_keys(entries: dict[str, Located]) -> None:
    """Raise InputError for a key that is no setting, with a suggestion where there is one.

    Options such as `optimizer.lr` are checked later, once the optimiser is known.
    """
    options = tuple(f"{name}." for name in CHOICES)
    for key, given in entries.items():
        for name, kinds in CHOICES.items():
            if key == f"{name}.name":  # The old options would not suit the new name.
                raise given.error(f'{key} cannot be set alone. Set or sweep "{name}".')
            if key != "name" and any(key in kind.model_fields for kind in kinds.values()):
                raise given.error(f'unknown setting "{key}". Did you mean "{name}.{key}"?')
    refuse_unknown(
        {key: given for key, given in entries.items() if not key.startswith(options)},
        [*Settings.model_fields, *_NEVER_SWEPT],
    )
