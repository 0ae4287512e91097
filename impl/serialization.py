"""Tensors in safetensors files, which torch reads too. Nothing is ever unpickled.

A `state_dict` is stored under its own names. Anything else, such as a dict of several states and an
epoch, also gets its structure as JSON in the metadata, with each tensor named by its path.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from impl.autograd.tensor import Tensor
from impl.backend import Array
from impl.creation import from_numpy
from impl.devices import Device, require_available
from impl.files import write_atomically

FORMAT_VERSION = 1
_VERSION_KEY = "rankwise.format"
_STRUCTURE_KEY = "rankwise.structure"


def save(obj: Any, f: str | os.PathLike[str]) -> None:
    """Write tensors, numbers and texts, in any nesting of dicts, lists and tuples.

    The file at `f` is replaced whole or not at all.
    """
    arrays: dict[str, Array] = {}
    structure, metadata = _describe(obj, "", arrays), {_VERSION_KEY: str(FORMAT_VERSION)}
    if structure != {"dict": [[name, {"tensor": name}] for name in arrays]}:
        metadata[_STRUCTURE_KEY] = json.dumps(structure)
    write_atomically(Path(f), safetensors.numpy.save(arrays, metadata))


def load(
    f: str | os.PathLike[str], map_location: Device = None, *, weights_only: bool = True
) -> Any:
    """Read a safetensors file, ours or another program's. It holds only data, whatever the flag."""
    require_available(map_location)
    Path(f).open("rb").close()  # the system's own error for a missing file or a folder
    try:
        with safetensors.safe_open(f, "numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get(_VERSION_KEY, str(FORMAT_VERSION))
            if version != str(FORMAT_VERSION):
                raise ValueError(
                    f"{f} has format version {version}, and this release reads "
                    f"{FORMAT_VERSION}. Upgrade rankwise."
                )
            tensors = {name: from_numpy(file.get_tensor(name)) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{f} is not a whole safetensors file: {error}") from None
    except TypeError as error:
        raise ValueError(f"{f}: {error}") from None
    if _STRUCTURE_KEY not in metadata:
        return tensors
    try:
        return _rebuild(json.loads(metadata[_STRUCTURE_KEY]), tensors)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(f"{f} is damaged: its {_STRUCTURE_KEY} cannot be read") from None


def _describe(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """`value` for JSON, with its tensors moved to `arrays`."""
    if isinstance(value, Tensor):
        while path in arrays or path == "__metadata__":
            path += "+"
        # safetensors writes an array's memory as it lies, so it must lie in C order.
        arrays[path] = np.asarray(value.numpy(force=True), order="C")
        return {"tensor": path}
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value

    def inner(key: Any, item: Any) -> Any:
        return _describe(item, f"{path}.{key}" if path else str(key), arrays)

    if isinstance(value, Mapping):
        return {"dict": [[inner("key", key), inner(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [inner(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise TypeError(
        f"save takes tensors, numbers and texts, but {path or 'this'} is {type(value).__name__}. "
        "Of a model or an optimiser, save its state_dict()."
    )


def _rebuild(node: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_rebuild(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors[content]
    return {"dict": dict, "tuple": tuple}[kind](_rebuild(content, tensors))
