"""The data sets of an experiment, each read once and then prepared by each task that uses it."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.experiment.building import build_task
from harness.experiment.choices.values import either, folded
from harness.experiment.located import Located, quoted
from harness.experiment.settings import Settings
from harness.experiment.sources import Sources, names_code, trying
from harness.tasks.arrays import from_arrays
from harness.tasks.base import Reading, Task
from harness.tasks.builtin import Regression
from harness.tasks.data import TaskData
from harness.tasks.text import SHAKESPEARE, read_text, tokenised
from impl.data import reading
from impl.data.bundled import load_mnist
from impl.data.labelled import DataError, Split
from impl.launcher.job import DEFAULT_TIMEOUT_S
from impl.train.cluster_data.feeder import Feeder

_BUNDLED = ("mnist", "shakespeare")

Values = Mapping[str, Located]  # a run's settings as they were written, for their locations


def dataset_name(given: Located) -> str:
    """Return the setting `dataset` as it was written, or a bundled one's name in lower case."""
    name = given.as_written().value
    if isinstance(name, dict | list | None) or not name.strip():
        raise given.refusal("dataset", f"Give {either([*_BUNDLED, 'a path', 'FILE.py:function'])}")
    return folded(name) if folded(name) in _BUNDLED else name


class Datasets:
    """Loads and keeps the data of an experiment's runs, or raises InputError for a fault.

    `connect` returns the client of the cluster that the runs will use, if there is one.
    """

    def __init__(self, sources: Sources, connect: Callable[[], Any] | None) -> None:
        self.feeder: Feeder | None = None  # It serves the data sets that stay on the cluster.
        self._connect = connect
        self.prepared: dict[str, TaskData] = {}  # by `Settings.data_name`
        self._sources = sources
        self._unprepared: dict[tuple[Any, ...], TaskData] = {}

    def load(self, settings: Settings, values: Values) -> TaskData:
        """Return a run's data as its task has prepared it, with any validation part."""
        if settings.data_name in self.prepared:
            return self.prepared[settings.data_name]
        with trying("task", settings.task, values["task"].where):
            task = build_task(settings)
        if path := self._path_of_parts(settings.dataset, values["dataset"]):
            with _warnings_printed():
                data = self._read_parts(path, settings, task, values)
            return self.prepared.setdefault(settings.data_name, data)
        if (key := (settings.dataset, settings.label, task.reads)) not in self._unprepared:
            read = self._call_function if names_code(settings.dataset) else self._read_files
            with _warnings_printed():
                self._unprepared[key] = read(settings, task.reads, values)
        with trying("task", settings.task, values["task"].where):
            if not isinstance(data := task.prepare(self._unprepared[key]), TaskData):
                raise TypeError(f"prepare must return a TaskData, not {type(data).__name__}")
        if settings.validation:
            if len(data.train.labels) < 2:
                raise values["validation"].error("there is only one training sample. Give none.")
            data = data.with_validation(settings.validation)
        return self.prepared.setdefault(settings.data_name, data)

    def _path_of_parts(self, name: str, given: Located) -> str | None:
        """Return the path for the workers, if the data set is Parquet that only they will read."""
        if name in _BUNDLED or names_code(name):
            return None
        if path := self._sources.find(name, given):
            if not path.is_dir():
                return None
            from harness.tasks.parquet import is_partitioned  # This loads Dask and pyarrow.

            return str(path.absolute()) if is_partitioned(path) else None
        if "://" in name:
            return name
        fixed = re.split(r"[*?[]", name)[0].rpartition("/")[0]  # a pattern's folder
        if re.search(r"[*?[]", name) and (folder := self._sources.find(fixed, given)):
            return str(folder.absolute() / name[len(fixed) :].lstrip("/"))
        return name if self._connect else None

    def _read_parts(self, path: str, settings: Settings, task: Task, values: Values) -> TaskData:
        """Have the workers survey a Parquet data set, which a task cannot prepare any further."""
        from harness.tasks.parquet import read_parquet  # This loads Dask and pyarrow.

        regression = type(task).prepare is Regression.prepare
        is_plain = type(task).prepare is Task.prepare and task.reads == "classes"
        if not (regression or is_plain):
            raise values["task"].error(
                f"{quoted(settings.dataset)} would be read as Parquet on the workers, which suits "
                "classification and regression, and their subclasses without a method prepare."
            )
        self.feeder = self.feeder or Feeder(self._connect and self._connect(), DEFAULT_TIMEOUT_S)
        try:
            return read_parquet(self.feeder, path, settings.label, regression, settings.validation)
        except DataError as error:
            raise InputError(*error.args) from None

    def _call_function(self, settings: Settings, reads: Reading | None, values: Values) -> TaskData:
        """Make a data set of what a user's function returns: a table, a text, or arrays."""
        name, label, given = settings.dataset, settings.label, values["dataset"]
        function = self._sources.user_code("dataset", given)
        with trying("dataset", function, given.where):
            returned = function.code.load()()
            if (frames := _tables_in(returned)) and reads in ("classes", "numbers"):
                table = reading.read_frames(frames, name, label, regression=reads == "numbers")
                return TaskData.from_files(table)
            if label is not None:
                raise ValueError("it returned no table for this task, so remove label")
            if not isinstance(returned, str):
                return from_arrays(returned, reads)
            if reads != "text":
                raise ValueError("it returned a text. Give task: language_model")
            return tokenised(returned, name)

    def _read_files(self, settings: Settings, reads: Reading | None, values: Values) -> TaskData:
        """Read a bundled data set or a path, in the way that the task asks for."""
        _require_readable(settings, reads, values)
        name, as_numbers = settings.dataset, reads == "numbers"
        try:
            if name == "mnist":
                digits = TaskData.from_files(load_mnist())
                return _as_numbers(digits) if as_numbers else digits
            if name == "shakespeare":
                return read_text(SHAKESPEARE)
            path = self._sources.path(name, values["dataset"])
            if reads == "text":
                return read_text(path)
            return TaskData.from_files(reading.read(path, settings.label, regression=as_numbers))
        except DataError as error:
            where, problem = error.args
            if reads != "text" and ".txt" in name.lower():
                problem += " To train on a text, give task: language_model."
            raise InputError(where, problem) from None


def _tables_in(returned: Any) -> list[Any]:
    """Return a lone DataFrame, or a training and a test one, which have the same named columns."""
    parts = [*returned] if isinstance(returned, tuple | list) and len(returned) == 2 else [returned]
    if not all(hasattr(part, "columns") for part in parts):
        return []
    first, last = ([*part.columns] for part in (parts[0], parts[-1]))
    return parts if len(parts) == 1 or (first == last and str in map(type, first)) else []


@contextmanager
def _warnings_printed() -> Iterator[None]:
    """Print the warnings that the block raises, each as one line."""
    with warnings.catch_warnings(record=True, action="default") as caught:
        yield
    for warning in caught:
        print(f"Warning: {warning.message}", file=sys.stderr)


def _require_readable(settings: Settings, reads: Reading | None, values: Values) -> None:
    """Raise InputError if the task or the label cannot apply to a data set in files."""
    name, task = settings.dataset, settings.task.name
    if reads not in ("classes", "numbers", "text"):
        raise values["task"].error(
            f"the task does not say how to read {quoted(name)}. Give its class the attribute "
            'reads = "classes", "numbers" or "text", or subclass a built-in task.'
        )
    if name == "shakespeare" and reads != "text":
        raise values["dataset"].error(f"{name} is a text. Give task: language_model, not {task}.")
    if name == "mnist" and reads == "text":
        raise values["task"].error(f"{task} needs a text. Give one, such as dataset: shakespeare.")
    if settings.label is not None and (name == "mnist" or reads == "text"):
        raise values["label"].error(f"{quoted(name)} is not read as a table. Remove label.")


def _as_numbers(data: TaskData) -> TaskData:
    """Return a data set of classes with each class number as one value to predict."""
    train, test = (
        Split(part.inputs, part.labels[:, None].astype(np.float32))
        for part in (data.train, data.test)
    )
    text = f"{data.description} The class numbers are the values to predict."
    return replace(data, train=train, test=test, num_classes=1, class_names=(), description=text)
