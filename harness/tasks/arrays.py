"""Making a data set of the arrays that a user's function returns. Nothing is standardised."""

import warnings
from typing import Any

import numpy as np

import impl
from harness.tasks.base import Reading
from harness.tasks.data import IGNORED, Array, TaskData, hold_out
from impl.data.columns import as_columns, is_array_like
from impl.data.labelled import HELD_OUT, Split
from impl.data.targets import one_class_each

_EXPECTED = (
    "it must return (inputs, targets), a pair (train, test) of those or of data sets, a DataFrame "
    "or a text"
)


def from_arrays(returned: Any, reads: Reading | None) -> TaskData:
    """Check and convert one part or two, or raise ValueError or TypeError with the cause.

    A part is a pair `(inputs, targets)` or a data set of such pairs. If there is only one, a share
    of it is held out for testing. `reads` is the task's attribute of that name.
    """
    has_two = _is_pair(returned) and all(map(_is_part, returned))
    given = returned if has_two else [returned]
    _check_columns(given)
    parts = list(map(_split, given))
    shapes = [(part.inputs.shape[1:], part.labels.shape[1:]) for part in parts]
    if shapes[0] != shapes[-1]:
        raise ValueError(f"its training samples have shapes {shapes[0]}, the others {shapes[1]}")
    if reads == "text" and parts[0].inputs.ndim == 1:
        raise ValueError("its tokens are not in windows. Reshape both arrays to (N, context)")
    labels, names = _targets([part.labels for part in parts], reads)
    parts = [Split(part.inputs, each) for part, each in zip(parts, labels, strict=True)]
    if not has_two and len(labels[0]) < 2:
        raise ValueError("it has one sample, which cannot be both trained on and tested")
    train, test = parts if has_two else hold_out(parts[0], HELD_OUT)

    if train.labels.dtype.kind == "f":
        outputs = train.labels[0].size
        kind = f"{outputs} to predict for each"
    else:
        tokens = [part.inputs for part in parts if reads == "text"]
        outputs = 1 + max(int(values.max()) for values in (*labels, *tokens))
        kind = f"{outputs} classes"
        if reads == "classes" and 2 * (used := len(np.unique(train.labels))) < outputs:
            advice = "Number the classes from 0, or give task: regression for measurements."
            warnings.warn(f"only {used} of {kind} have training samples. {advice}", stacklevel=1)
    description = (
        f"{len(train.labels)} training and {len(test.labels)} test samples of shape "
        f"{train.inputs.shape[1:]} and type {train.inputs.dtype}, with {kind}."
    )
    if not has_two:
        description += f" No test part was given, so a random {HELD_OUT:.0%} are a hold-out."
    return TaskData(train, test, outputs, description, class_names=names, held_out=not has_two)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_data_set(value: Any) -> bool:
    """Say whether `value` gives its samples by index, and is no array or plain container."""
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_indexed and not (is_array_like(value) or isinstance(value, tuple | list | dict | str))


def _is_part(value: Any) -> bool:
    """Say whether `value` is a part of the data, and not just its inputs or its targets."""
    return _is_data_set(value) or (_is_pair(value) and all(map(is_array_like, value)))


def _check_columns(parts: list[Any]) -> None:
    """Raise if the titles of DataFrames show that their columns would be mixed up."""
    titles = [[list(getattr(x, "columns", ())) for x in part] for part in parts if _is_pair(part)]
    if any(inputs == targets and str in map(type, inputs) for inputs, targets in titles):
        raise ValueError(
            "its inputs and its targets have the same columns. If they are a training and a test "
            "table, return each as a pair (inputs, targets)"
        )
    for ours, theirs in zip(*titles, strict=True) if len(titles) == 2 else ():
        if ours and theirs and ours != theirs:
            raise ValueError("its two parts must have the same columns, in the same order")


def _split(part: Any) -> Split:
    """Convert a part to two arrays. Floats become float32, and signed integers int64."""
    if _is_data_set(part):
        samples = [part[index] for index in range(len(part))]
        if not all(map(_is_pair, samples)):
            raise TypeError("each sample of its data set must be a pair (input, target)")
        part = [[np.asarray(sample[field]) for sample in samples] for field in (0, 1)]
    if not (_is_pair(part) and all(is_array_like(x) or isinstance(x, list) for x in part)):
        raise TypeError(f"{_EXPECTED}, where inputs and targets are one array each")
    plain = [x.numpy(force=True) if isinstance(x, impl.Tensor) else x for x in part]
    inputs, labels = (x.numpy() for x in as_columns("the data", plain, impl.float32))
    if not len(labels):
        raise ValueError("a part of its data has no samples")
    for name, values in {"inputs": inputs, "targets": labels}.items():
        if (faulty := ~np.isfinite(values).reshape(len(values), -1).all(1)).any():
            raise ValueError(f"the {name} of sample {faulty.argmax()} are NaN or infinite")
    return Split(inputs, labels)


def _targets(parts: list[Array], reads: Reading | None) -> tuple[list[Array], tuple[str, ...]]:
    """Return each part's targets in the form that `Task.reads` describes, and any class names."""
    if reads is None:
        return parts, ()
    if reads == "numbers":
        return [(x[:, None] if x.ndim == 1 else x).astype(np.float32) for x in parts], ()
    if any((x % 1).any() for x in parts):
        raise ValueError(
            "its targets are not whole numbers. To predict them, give task: regression"
        )
    if reads == "classes":
        parts = list(map(one_class_each, parts))
    parts = [x.astype(np.int64) for x in parts]
    values = np.setdiff1d(np.concatenate(parts), IGNORED)
    if values.min(initial=0) >= 0:
        return parts, ()
    if reads == "text" or parts[0].ndim > 1:
        raise ValueError(f"its targets include {values[0]}. Mark padding with {IGNORED}")
    numbered = [np.where(x == IGNORED, x, np.searchsorted(values, x)) for x in parts]
    return numbered, tuple(map(str, values))
