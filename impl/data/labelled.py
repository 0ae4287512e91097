"""A data set in memory, the unchecked samples that it is built from, and the errors about them."""

import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from impl.backend import Array

HELD_OUT = 0.2  # the fraction of the samples that is held out if there is no test split
HOLD_OUT_SEED = 0  # fixed, so that runs with different seeds are scored on the same samples


class DataError(ValueError):
    """A data file is missing or cannot be used. It is a `ValueError`.

    The message names the file, the line or sample if there is one, the cause and a remedy.

    Args:
        where: The file, or a location in it.
        problem: The cause and the remedy.
    """

    def __init__(self, where: object, problem: str) -> None:
        super().__init__(where, problem)

    def __str__(self) -> str:
        return ": ".join(map(str, self.args))


def warn(where: object, doubt: str) -> None:
    """Warn about a file in the form of a `DataError`, at the line that asked for the data."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    ours = next(i for i, name in enumerate(modules) if not name.startswith("impl.data."))
    warnings.warn(f"{where}: {doubt}", stacklevel=ours + 1)


def listed(items: Sequence[str], most: int = 12) -> str:
    """Join `items` with commas for a message, and give only the number of those beyond `most`."""
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest} more" if rest > 0 else "")


@dataclass(frozen=True)
class Places:
    """Where the samples stand in their file, for messages."""

    form: str = "{}, sample {}"  # It is filled with the file and a number.
    numbers: Array | None = None  # each sample's line or row, unless that is its index

    def locate(self, file: object, sample: int) -> str:
        """Return the place of a sample in `file`, such as `train.csv:3`."""
        return self.form.format(file, sample if self.numbers is None else self.numbers[sample])


@dataclass(frozen=True)
class LabelColumn:
    """The column of a table that the labels came from."""

    name: str  # as messages call it
    is_given: bool  # whether the user chose it with `label`
    keeps_numbers: bool  # whether whole-number labels may serve as their own class indices
    spellings: Mapping[float, str] = field(default_factory=dict)  # of labels that are numbers


@dataclass(frozen=True)
class RawSplit:
    """The training or test samples as a reader found them, unchecked, with their origin."""

    inputs: Array
    labels: Array  # numbers or names
    inputs_file: Path | str
    labels_file: Path | str
    places: Places = Places()
    column: LabelColumn | None = None
    is_mixed: bool = False  # whether the inputs are float32 columns that cannot be pixels
    notes: tuple[str, ...] = ()  # sentences on what the reader left out, encoded and filled


RawSplits = tuple[RawSplit, RawSplit | None]  # for training, and for testing if there is one


@dataclass(frozen=True)
class Split:
    """The training or test samples once they are checked, but not yet standardised."""

    inputs: Array  # (N, C, H, W) or (N, F). It is uint8 if possible, since workers get a copy.
    labels: Array  # int64 (N,) for classes, or float32 (N, K) in their own units for regression


class Scale(NamedTuple):
    """The mean and the standard deviation by which values are standardised."""

    mean: Any  # one for all the values, or an array with one for each column
    std: Any

    def apply(self, values: Array) -> Array:
        """Return `(values - mean) / std` as a new array of float32."""
        result = values.astype(np.float32)
        result -= np.float32(self.mean)
        result /= np.float32(self.std)
        return result


@dataclass(frozen=True)
class LabelledData:
    """A checked data set, with the statistics that standardise its inputs."""

    train: Split
    test: Split
    num_classes: int  # for regression, the number of targets of each sample
    mean: Array | float  # one for all the values, or one for each feature
    std: Array | float
    held_out: bool = False  # whether the test split was drawn from the training samples
    class_names: tuple[str, ...] = ()  # by class index, and empty for regression
    label_column: str = ""
    notes: tuple[str, ...] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample's input."""
        return self.train.inputs.shape[1:]

    def standardise(self, inputs: Array) -> Array:
        """Convert stored inputs to float32, subtract the mean and divide by the deviation."""
        return Scale(self.mean, self.std).apply(inputs)

    def describe(self) -> str:
        """Return a few sentences for a report: the sizes, the labels, and what was done."""
        if self.train.labels.dtype.kind == "f":
            noun, outputs = "targets", f"with {self.num_classes} to predict for each"
        else:
            noun, outputs = "labels", f"in {self.num_classes} classes"
        sentences = [
            f"{len(self.train.labels)} training and {len(self.test.labels)} test samples of shape "
            f"{self.input_shape}, {outputs}."
        ]
        if self.label_column:
            sentences.append(f"The {noun} are in {self.label_column}.")
        if self.class_names:
            sentences.append(f"The classes are {listed([x[:40] for x in self.class_names])}.")
        if self.held_out:
            sentences.append(
                f"No test part was given, so {HELD_OUT:.0%} of its samples are a hold-out, drawn "
                f"with seed {HOLD_OUT_SEED}."
            )
        return " ".join([*sentences, *self.notes])


def hold_out(samples: int) -> tuple[Array, Array]:
    """Return the indices of the training and of the test samples, drawn with a fixed seed.

    Both come out shuffled, because a file without a test split is often sorted by class.
    """
    order = np.random.default_rng(HOLD_OUT_SEED).permutation(samples)
    test, train = np.split(order, [max(1, round(samples * HELD_OUT))])
    return train, test
