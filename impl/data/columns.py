"""Converting in-memory data, such as arrays, lists and DataFrames, to columns for `Trainer`.

A column is a tensor with one row for each sample, or a tuple or dict of such tensors. In
`(inputs, targets)`, both items are columns.
"""

from typing import Any

import numpy as np

from impl import dtypes
from impl.autograd.tensor import Tensor
from impl.backend import Array
from impl.creation import as_tensor
from impl.pytree import leaves, map_leaves, nodes
from impl.torch_objects import from_torch


def are_columns(data: Any) -> bool:
    """Guess whether `data` is columns such as `(inputs, targets)`, and not a list of samples."""
    if not (isinstance(data, tuple | list) and data):
        return False
    if any(map(is_array_like, data)):
        return True
    if not all(isinstance(item, list | tuple | dict) for item in data):
        return False
    if any(isinstance(item, dict) or len(item) != len(data[0]) or not item for item in data):
        return isinstance(data, tuple)
    # What is left is a table, whose rows may be the samples or the columns. A sample's fields
    # seldom have the same shape, and there are seldom more fields than samples.
    if len(data) == 2 and isinstance(data, tuple):
        shapes = {np.shape(leaf)[:1] if is_array_like(leaf) else () for leaf in leaves(data)}
        if all(isinstance(x, list) for x in data) or (len(shapes) == 1 and shapes != {()}):
            return True
    return len(data[0]) > len(data) and all(_shape(row[0]) == _shape(row[-1]) for row in data)


def as_columns(name: str, data: Any, floats: dtypes.dtype) -> tuple[Any, ...]:
    """Convert each array, DataFrame and list in `data` to a tensor, and check their lengths.

    Tuples and dicts keep their nesting. Floating-point values get the type `floats`, unless they
    are in a tensor already. `name` is what errors call the data.
    """
    # `zip(*samples)` gives columns as tuples, which must not be mistaken for nesting. A tuple of
    # numbers is surely a column, so every tuple of that length is converted to a list.
    column_lengths = {
        len(x) for x in data if isinstance(x, tuple) and all(_shape(item) == () for item in x)
    }
    listed = (list(x) if isinstance(x, tuple) and len(x) in column_lengths else x for x in data)
    columns = map_leaves(
        lambda values: as_column(name, values, floats),
        tuple(listed),
        is_leaf=lambda values: isinstance(values, list),
    )
    if len(columns) < 2:
        raise ValueError(f"{name} needs inputs and targets, and has only one tensor")
    lengths = [len(tensor) if tensor.ndim else "no" for tensor in leaves(columns)]
    if len(set(lengths)) != 1 or "no" in lengths:
        raise ValueError(f"{name}: the tensors have {lengths} rows, not equal")
    return columns


def is_array_like(value: Any) -> bool:
    """Say whether NumPy can convert `value` directly, as it can a tensor or a DataFrame."""
    return hasattr(value, "__array__")


def _shape(value: Any) -> tuple[int, ...]:
    """Return an array's shape, `(length,)` for a list, tuple or dict, and `()` for a number."""
    return (len(value),) if isinstance(value, list | tuple | dict) else tuple(np.shape(value))


def as_column(name: str, values: Any, floats: dtypes.dtype) -> Tensor:
    """Convert one column to a tensor, as `as_array` does. Any tensor keeps its type."""
    values = from_torch(values)
    return (
        values.detach() if isinstance(values, Tensor) else as_tensor(as_array(name, values, floats))
    )


def as_array(name: str, values: Any, floats: dtypes.dtype) -> Array:
    """Convert one column to an array: floating-point values to `floats`, and signed ones to int64.

    Ragged lists and values that are not numbers raise.
    """
    if is_frame(values):
        values = _frame_to_array(name, values, floats)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(
            f"{name} has a list whose items differ in shape. Pad them to one shape."
        ) from None
    if array.dtype.kind not in "biuf":
        example = next((x for x in array.flat if not isinstance(x, int | float)), array.dtype)
        raise TypeError(
            f"{name} has a list or column with other values than numbers, such as {example!s:.40}. "
            "Encode them as numbers, and fill in any that are missing."
        )
    wanted: Any = {"f": floats._numpy, "i": np.int64}.get(array.dtype.kind, array.dtype)
    return array.astype(wanted, copy=False)


def is_dask(value: Any) -> bool:
    """Say whether `value` is a Dask array, DataFrame or Series."""
    return hasattr(type(value), "__dask_graph__") and hasattr(type(value), "to_delayed")


def has_dask(data: Any) -> bool:
    """Say whether `data` is or contains a Dask collection. A long list is not searched."""
    return any(map(is_dask, nodes(data, is_leaf=lambda container: len(container) > 1000)))


def is_frame(value: Any) -> bool:
    """Say whether `value` is a DataFrame, of pandas or of Dask."""
    return hasattr(type(value), "columns") and hasattr(value, "select_dtypes")


def _frame_to_array(name: str, frame: Any, floats: dtypes.dtype) -> Array:
    """Convert a DataFrame to int64 if all its columns hold integers, and otherwise to `floats`."""
    for title, column in frame.items():
        if column.dtype.kind not in "biuf":
            raise TypeError(
                f"{name}: the column {title!r} holds {column.dtype}, not numbers. Encode it, as "
                "pandas.get_dummies does, or drop it."
            )
        if not isinstance(column.dtype, np.dtype) and column.isna().any():
            raise ValueError(f"{name}: the column {title!r} has missing values. Fill them in.")
    all_integers = all(dtype.kind in "iu" for dtype in frame.dtypes)
    return frame.to_numpy(np.int64 if all_integers else floats._numpy)
