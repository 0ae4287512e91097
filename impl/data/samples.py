"""A whole data set as a rank holds it: any rows of it can be had as one batch."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from impl import dtypes
from impl.autograd.tensor import Tensor, wrap
from impl.backend import Array
from impl.backend.memory import moved
from impl.creation import as_tensor
from impl.data.datasets import IterableDataset, Subset, TensorDataset
from impl.data.loader import DataLoader, default_collate, fetch
from impl.devices import CPU, device


class Batch(NamedTuple):
    """Some rows of tensors. They are gathered late, so that a compiled step does that too."""

    rows: Tensor | None  # None for all
    tensors: Sequence[Tensor]  # the model's arguments, and then the targets

    @property
    def size(self) -> int:
        return len(self.tensors[-1] if self.rows is None else self.rows)


class Samples(Protocol):
    def __len__(self) -> int: ...

    def take(self, rows: Array | slice) -> Batch: ...

    def to(self, place: device) -> "Samples":
        """The same, with their batches on that device."""

    def at_hand(self, rows: Array) -> Array:
        """Those rows, where `take` reads them. So an epoch's order is moved once."""


class Tensors:
    """Samples that are rows of tensors. The last tensor has the targets."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors[0])

    def take(self, rows: Array | slice) -> Batch:
        if isinstance(rows, slice):
            return Batch(None, [each[rows] for each in self._tensors])
        return Batch(wrap(rows), self._tensors)

    def to(self, place: device) -> "Tensors":
        return Tensors(*(each.to(place) for each in self._tensors))

    def at_hand(self, rows: Array) -> Array:
        return moved(rows, self._tensors[0].device)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker keeps them between jobs, and should hold no GPU's memory meanwhile."""
        return Tensors, self.to(CPU)._tensors

    def checksum(self) -> str:
        sums = [
            zlib.crc32(np.ascontiguousarray(each.numpy(force=True)).data) for each in self._tensors
        ]
        return f"{zlib.crc32(repr(sums).encode()):08x}"


class Collated:
    """Samples that a data set makes when it is asked, perhaps with random changes."""

    def __init__(self, dataset: Any, floats: dtypes.dtype, place: device = CPU) -> None:
        self._dataset, self._floats, self._place = dataset, floats, place

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, rows: Array | slice) -> Batch:
        keys = range(len(self))[rows] if isinstance(rows, slice) else rows.tolist()
        batch = fetch(self._dataset, keys, default_collate)
        if not (isinstance(batch, list | tuple) and len(batch) > 1):
            raise TypeError("a sample must be a tuple of the model's inputs and then the target")
        # NumPy's and Python's reals arrive as float64.
        is_wide = [getattr(each, "dtype", None) is dtypes.float64 for each in batch]
        batch = [x.to(self._floats) if wide else x for x, wide in zip(batch, is_wide, strict=True)]
        return Batch(None, [x.to(self._place) if isinstance(x, Tensor) else x for x in batch])

    def to(self, place: device) -> "Collated":
        return Collated(self._dataset, self._floats, place)

    def at_hand(self, rows: Array) -> Array:
        return rows


def as_samples(name: str, data: Any, floats: dtypes.dtype) -> Samples:
    """From a data set, or a tuple of tensors or arrays. Arrays of reals become `floats`."""
    if isinstance(data, DataLoader):
        raise TypeError(f"{name} must be a data set, not a DataLoader. Give its .dataset.")
    if isinstance(data, tuple | list) and data and all(hasattr(x, "__array__") for x in data):
        data = TensorDataset(*(_as_tensor(each, floats) for each in data))
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not is_indexed or isinstance(data, IterableDataset | Tensor | np.ndarray | dict | str):
        raise TypeError(
            f"{name} must be a data set with a length, or a tuple such as (inputs, targets), "
            f"not {type(data).__name__}"
        )
    if not len(data):
        raise ValueError(f"{name} has no samples")
    source = data
    while type(source) is Subset:
        source = source.dataset
    if type(source) is not TensorDataset:
        return Collated(data, floats)
    if len(source.tensors) < 2:
        raise ValueError(f"{name} needs inputs and targets, and has only one tensor")
    tensors = source.tensors if data is source else fetch(data, range(len(data)), default_collate)
    return Tensors(*(each.detach() for each in tensors))


def _as_tensor(values: Any, floats: dtypes.dtype) -> Tensor:
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    wanted: Any = {"f": floats._numpy, "i": np.int64}.get(array.dtype.kind, array.dtype)
    return as_tensor(array.astype(wanted, copy=False))
