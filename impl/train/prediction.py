"""What `Trainer.predict` does: run a model on inputs, and return outputs of the inputs' kind."""

import functools
import operator
import os
import pickle
import socket
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

import impl
from impl import Tensor, nn, usercode
from impl.autograd.methods.conversion import to_device
from impl.data.columns import as_array, as_column, has_dask, is_array_like, is_dask
from impl.data.datasets import is_stream
from impl.data.loader import DataLoader
from impl.data.samples import refuse_loader, rows_of, tensors_in
from impl.launcher.packing import pack, unpack
from impl.launcher.process import once_per_process, state_restored
from impl.parallel.arguments import float_type, model_device
from impl.pytree import leaves, map_leaves
from impl.torch_objects import Facade, is_torch, to_torch
from impl.train.modes import evaluating
from impl.train.sources.base import slices


def predict(model: nn.Module, data: Any, batch_size: int) -> Any:
    """Return the model's outputs for `data`, as `Trainer.predict` describes them."""
    if is_dask(data):
        return _predict_lazily(model, data, batch_size)
    refuse_loader("data", data)
    if has_dask(data):
        raise TypeError("predict takes one Dask array or DataFrame, with the inputs alone")
    if not (isinstance(data, tuple | list | dict) or is_array_like(data)):
        outputs = _outputs(model, _batches_of_dataset(model, data, batch_size))
        return map_leaves(to_torch, outputs) if isinstance(model, Facade) else outputs
    inputs = data if isinstance(data, tuple) else (data,)
    outputs = _outputs(model, _batches_of_columns(model, inputs, batch_size))
    first = next(leaves(inputs))
    if isinstance(first, Tensor):
        return outputs
    if is_torch(first, "Tensor"):
        return map_leaves(to_torch, outputs)
    return map_leaves(lambda output: _like(first, output.numpy(force=True)), outputs)


def _batches_of_columns(model: nn.Module, inputs: tuple[Any, ...], size: int) -> Iterator[Any]:
    """Yield the model's arguments for each batch of tensors, arrays or frames."""
    convert = functools.partial(as_column, "data", floats=float_type(model))
    columns = map_leaves(convert, inputs, is_leaf=lambda values: isinstance(values, list))
    lengths = [len(tensor) if tensor.ndim else 0 for tensor in tensors_in(columns)]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ValueError(f"data must have equally many rows, 1 or more, but has {lengths}")
    batches = (rows_of(columns, rows) for rows in slices(slice(0, lengths[0]), size))
    # A model may change its inputs in place, so it gets copies.
    return (map_leaves(Tensor.clone, batch) for batch in batches)


def _batches_of_dataset(model: nn.Module, dataset: Any, size: int) -> Iterator[Any]:
    """Yield the model's arguments for each batch of a data set, without any targets."""
    if not (is_stream(dataset) or hasattr(dataset, "__getitem__")):
        raise TypeError(f"data must be inputs or a data set, not {type(dataset).__name__}")

    def narrowed(value: Any) -> Any:
        is_wide = isinstance(value, Tensor) and value.dtype is impl.float64
        return value.to(float_type(model)) if is_wide else value

    for batch in DataLoader(dataset, size):
        yield map_leaves(
            narrowed, batch[:-1] or batch if isinstance(batch, list | tuple) else [batch]
        )


def _outputs(model: nn.Module, batches: Iterator[Any]) -> Any:
    """Run the model in evaluation mode on each batch of arguments, and join the outputs."""
    device = model_device(model)
    with evaluating(model), impl.no_grad():
        outputs = [model(*to_device(inputs, device)) for inputs in batches]
    if not outputs:
        raise ValueError("data has no samples")
    by_leaf = zip(*map(leaves, outputs), strict=True)
    return map_leaves(lambda _: impl.cat(next(by_leaf)), outputs[0])


def _like(inputs: Any, output: np.ndarray) -> Any:
    """Return an output as a frame with the index of `inputs`, if they are pandas's."""
    if not hasattr(inputs, "iloc"):
        return output
    import pandas as pd

    width = int(np.prod(output.shape[1:]))
    titles = [f"output_{i}" for i in range(width)]
    return pd.DataFrame(output.reshape(len(output), width), inputs.index, titles)


class _Predictor:
    """A model as one value of a Dask graph, which predicts a partition when it is called.

    It has the model's pickle, and each of a worker's threads loads a model of its own. `empty` is
    the output for no samples.
    """

    def __init__(self, model: nn.Module, batch_size: int, empty: np.ndarray) -> None:
        self._packed, self._batch_size, self._empty = pack(model), batch_size, empty
        self._modules, self._origin = usercode.user_modules(), _this_process()
        self._by_thread: dict[int, nn.Module] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_thread": {}}

    def __sizeof__(self) -> int:
        return len(self._packed)

    def __call__(self, partition: Any) -> Any:
        if not len(partition):
            return _like(partition, self._empty)
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = self._load()
        return predict(self._by_thread[thread], partition, self._batch_size)

    def _load(self) -> nn.Module:
        """Unpickle the model. Another process is lent the user's modules for that, as in a job."""
        if _this_process() == self._origin:
            return unpack(self._packed)
        with once_per_process("job", state_restored):
            usercode.make_importable(self._modules)
            return unpack(self._packed)


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _predict_lazily(model: nn.Module, data: Any, batch_size: int) -> Any:
    """Return a Dask collection of the outputs, with the model as it is now."""
    import dask
    import dask.array as da

    is_array = hasattr(data, "chunks")
    columns = as_array("data", data._meta, float_type(model))
    probe = np.zeros((1, *(data if is_array else columns).shape[1:]), columns.dtype)
    if not isinstance(output := predict(model, probe, 1), np.ndarray):
        raise TypeError("on a Dask collection, predict needs a model that returns one tensor")
    predictor = _Predictor(model, batch_size, output[:0])
    # It is loaded from bytes, so that the scheduler does not need rankwise installed.
    node = dask.delayed(pickle.loads, name="rankwise-model", pure=True)(pack(predictor))
    if not is_array:
        import dask.dataframe as dd

        meta = _like(data._meta, output[:0])
        return dd.map_partitions(operator.call, node, data, meta=meta, token="rankwise-predict")
    rows = data.rechunk(dict.fromkeys(range(1, data.ndim), -1), method="tasks")
    new_axes = {data.ndim + i: size for i, size in enumerate(output.shape[1:])}
    return da.blockwise(
        operator.call,
        (0, *new_axes),
        *(node, None, rows, tuple(range(data.ndim))),
        new_axes=new_axes,
        concatenate=True,
        meta=output[:0],
        token="rankwise-predict",
    )
