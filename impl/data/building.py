"""Building a data set from what a reader in `formats` found: checks, hold-out and statistics."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from impl.backend import Array
from impl.data.labelled import DataError, LabelledData, RawSplit, Split, hold_out
from impl.data.targets import as_classes, as_measurements

_MIN_IMAGE_SIDE = 8  # For smaller sides, a square number of features may be a coincidence.
_CHUNK = 2**20  # values worked on at once, so that no temporary grows with the data


def build_dataset(train: RawSplit, test: RawSplit | None, regression: bool) -> LabelledData:
    """Check what a reader found, and make a data set of it.

    If `test` is None, a fixed random fraction of the training samples is held out instead.
    """
    raws = [_validated(raw) for raw in (train, test) if raw]
    if raws[0].inputs.shape[1:] != raws[-1].inputs.shape[1:]:
        raise DataError(
            raws[1].inputs_file,
            f"its samples have shape {raws[1].inputs.shape[1:]}, but those for training have "
            f"{raws[0].inputs.shape[1:]}. Give parts of one data set.",
        )
    labels, names = (as_measurements(raws), ()) if regression else as_classes(raws)
    splits = [Split(raw.inputs, each) for raw, each in zip(raws, labels, strict=True)]
    if test is None:
        splits = [Split(raws[0].inputs[rows], labels[0][rows]) for rows in hold_out(len(labels[0]))]
    training, testing = splits
    return LabelledData(
        training,
        testing,
        training.labels.shape[1] if regression else len(names),
        *_mean_and_std(training.inputs),
        held_out=test is None,
        class_names=names,
        label_column=train.column.name if train.column else "",
        notes=train.notes,
    )


def narrowed(values: Array) -> Array:
    """Return `values` as a contiguous uint8 array if that loses nothing, and else as float32."""
    if values.dtype == np.uint8 or all((x.astype(np.uint8) == x).all() for x in _chunks(values)):
        return np.ascontiguousarray(values, np.uint8)
    return np.ascontiguousarray(values, np.float32)


def is_image_size(features: int) -> bool:
    """Say whether a flat row with this many features should be read as a square image."""
    side = math.isqrt(features)
    return side >= _MIN_IMAGE_SIDE and side * side == features


def _validated(raw: RawSplit) -> RawSplit:
    """Return `raw` with its inputs in their final type and shape.

    It raises `DataError` for inputs that are not finite numbers, or are not as many as the labels.
    """
    inputs = raw.inputs
    if inputs.dtype.kind not in "biuf" or not 2 <= inputs.ndim <= 4 or not inputs.size:
        raise DataError(
            raw.inputs_file,
            f"it holds {inputs.dtype} of shape {inputs.shape}. Give numbers, with a row or an "
            "image for each sample.",
        )
    if (count := len(np.atleast_1d(raw.labels))) != len(inputs):
        samples = f"{Path(raw.inputs_file).name} has {len(inputs)} samples"
        problem = f"it has {count} labels, but {samples}. Give one label for each."
        raise DataError(raw.labels_file, problem)
    if not raw.is_mixed:
        inputs = narrowed(_channels_first(inputs))
    if inputs.dtype.kind == "f" and not all(np.isfinite(chunk).all() for chunk in _chunks(inputs)):
        sample = next(i for i, row in enumerate(inputs) if not np.isfinite(row).all())
        kind = "NaN" if np.isnan(inputs[sample]).any() else "infinite, or too large for float32"
        raise DataError(
            raw.places.locate(raw.inputs_file, sample),
            f"a value is {kind}. Fix or remove the sample.",
        )
    return replace(raw, inputs=inputs)


def _channels_first(inputs: Array) -> Array:
    """Reshape images to (N, C, H, W). Flat rows stay flat, unless they are square images."""
    if inputs.ndim == 2 and is_image_size(inputs.shape[1]):
        side = math.isqrt(inputs.shape[1])
        return inputs.reshape(-1, 1, side, side)
    if inputs.ndim == 3:
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:  # channels last, as in Keras
        return inputs.transpose(0, 3, 1, 2)
    return inputs


def _mean_and_std(inputs: Array) -> tuple[Array, Array]:
    """Return the mean and the standard deviation with which to standardise `inputs`.

    Images and rows of bytes get one of each, since pixels share a scale. Any other table gets them
    for each column. A deviation of zero becomes 1.
    """
    axis = 0 if inputs.ndim == 2 and inputs.dtype != np.uint8 else None
    mean = inputs.mean(axis, np.float64)
    squares = sum(np.square(chunk - mean).sum(axis) for chunk in _chunks(inputs))
    std = np.sqrt(squares / (inputs.size if axis is None else len(inputs)))
    return mean, np.where(std > np.finfo(np.float32).tiny, std, 1)


def _chunks(values: Array) -> Iterator[Array]:
    """Yield `values` in slices of rows, each with about `_CHUNK` elements."""
    rows = max(1, _CHUNK // math.prod(values.shape[1:]))
    return (values[start : start + rows] for start in range(0, len(values), rows))
