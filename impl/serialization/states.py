"""`save` and `load`, for tensors, NumPy arrays, numbers and strings in any nesting.

A flat dict of tensors, such as a `state_dict`, is stored under its own names. Anything else, such
as a dict of several states and an epoch, is flattened. Each tensor is then named by its path, and
the nesting is stored as JSON in the metadata.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from impl import dtypes
from impl.autograd.methods.conversion import to_device
from impl.autograd.tensor import Tensor
from impl.backend import gpus
from impl.creation import from_numpy
from impl.devices import Device
from impl.serialization import container
from impl.serialization.container import AnyFile, Content, DamagedFileError

_PLAIN_KINDS = "biufcmMSU"  # NumPy's kinds of numbers, times and texts, which are only their bytes


@dataclass(frozen=True)
class EncodedList:
    """A list whose items are JSON texts from `encode_item`, which `save` writes as they are.

    It saves encoding a long history again for each checkpoint. It loads as an ordinary list.
    """

    items: Sequence[str]


def encode_item(value: Any) -> str:
    """Encode nested numbers and strings as JSON, to be an item of an `EncodedList`."""
    return json.dumps(_describe(value, "", {}))


def save(obj: Any, f: AnyFile) -> None:
    """Write tensors, NumPy arrays, numbers, strings and None, nested in dicts, lists and tuples.

    Unlike `torch.save`, it writes a safetensors file and pickles nothing. So save the
    `state_dict()` of a model or an optimiser, or use `save_model`. Equal content gives equal bytes.

    Args:
        obj: The values to save.
        f: The file's path. A name that ends in `.gz` gets it gzipped. An existing file is replaced
            completely or not at all, even by a crash or a full disk. It may also be an open binary
            file, such as a `BytesIO`, which is simply written to.

    Raises:
        TypeError: If `obj` holds any other kind of object.

    Examples:
        >>> impl.save({"epoch": 3, "model": nn.Linear(3, 2).state_dict()}, "state.safetensors")
        >>> state = impl.load("state.safetensors")
        >>> state["epoch"], state["model"]["weight"].shape
        (3, (2, 3))
    """
    container.write(f, *_flatten(obj))


def load(f: AnyFile, map_location: Device = None, *, weights_only: bool = True) -> Any:
    """Read what `save` wrote, or the tensors of any other safetensors file as a dict.

    It cannot read the pickles that `torch.save` writes.

    Args:
        f: The file's path, or an open binary file, which is read to its end. It may be gzipped.
        map_location: The device for the tensors. A file names no device, so the default is the CPU.
        weights_only: Accepted for torch's sake. Loading never runs code, whatever it says.

    Raises:
        DamagedFileError: If the file is cut short, corrupted, or not a safetensors file.
        ValueError: If it has a newer format version, or a tensor of a type that rankwise lacks.

    Examples:
        >>> impl.save([impl.ones(2), "text"], "list.safetensors.gz")
        >>> ones, text = impl.load("list.safetensors.gz")
        >>> ones.tolist(), text
        ([1.0, 1.0], 'text')
    """
    device, loaded = gpus.resolved(map_location), unflatten(f, container.read(f))
    return loaded if device.type == "cpu" else to_device(loaded, device)


def require_saveable(obj: Any, name: str) -> None:
    """Raise `TypeError` if `save` would refuse `obj`, which the message calls `name`."""
    _describe(obj, name, {})


def to_bytes(obj: Any) -> bytes:
    """Return the bytes that `save` would write for `obj`, to send them to another rank."""
    return container.encode(*_flatten(obj))


def from_bytes(content: bytes) -> Any:
    """Return the values that `to_bytes` encoded."""
    return unflatten("a message", container.decode("a message", content))


def unflatten(f: AnyFile, content: Content) -> Any:
    """Put a file's tensors back into the nesting that its metadata describes, if it has any."""
    if "structure" not in content.metadata:
        return content.tensors
    try:
        return _rebuild(json.loads(content.metadata["structure"]), content.tensors)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise DamagedFileError(f"{f} is damaged: its structure cannot be read") from None


def _flatten(obj: Any) -> Content:
    """Split `obj` into tensors by name and the metadata that describes its nesting.

    A flat dict of tensors needs no such metadata.
    """
    tensors: dict[str, Tensor] = {}
    structure = _describe(obj, "", tensors)
    is_flat = structure == {"dict": [[name, {"tensor": name}] for name in tensors]}
    return Content(tensors, {} if is_flat else {"structure": _as_json(structure)})


def _as_json(structure: Any) -> str:
    """Encode the result of `_describe` as JSON, splicing in the texts of each `EncodedList`."""
    lists: dict[str, EncodedList] = {}

    def placeholder(encoded: EncodedList) -> str:
        lists[token := secrets.token_hex(16)] = encoded
        return token

    text = json.dumps(structure, default=placeholder)
    for token, encoded in lists.items():
        text = text.replace(f'"{token}"', f"[{', '.join(encoded.items)}]")
    return text


def _describe(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return the nesting of `value` in a form that JSON can hold, and add its tensors to `tensors`.

    A tensor becomes `{"tensor": name}`, and is named by its `path`. A NumPy array is stored as
    a tensor too: of its bytes, if tensors lack its type. Dicts and tuples are tagged, because JSON
    has no tuples and only strings as keys.
    """
    if isinstance(value, Tensor):
        while path in tensors or path == "__metadata__":
            path += "+"
        tensors[path] = value
        return {"tensor": path}
    if type(value) in (np.ndarray, np.memmap):
        if value.dtype in dtypes.BY_NUMPY or dtypes.is_bfloat16(value.dtype):
            return {"array": _describe(from_numpy(value), path, tensors)}
        if value.dtype.kind in _PLAIN_KINDS:
            content = from_numpy(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return {"bytes": [_describe(content, path, tensors), value.dtype.str, [*value.shape]]}
        raise TypeError(
            f"save takes arrays of numbers or texts, but {path or 'this'} holds {value.dtype}"
        )
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if isinstance(value, str | int | float | EncodedList | None):
        return value

    def inner(key: Any, item: Any) -> Any:
        return _describe(item, f"{path}.{key}" if path else str(key), tensors)

    if isinstance(value, Mapping):
        return {"dict": [[inner("key", key), inner(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [inner(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise TypeError(
        f"save takes tensors, arrays, numbers and texts, but {path or 'this'} is "
        f"{type(value).__name__}. Of a model or an optimiser, save its state_dict()."
    )


def _rebuild(node: Any, tensors: dict[str, Tensor]) -> Any:
    """Undo `_describe`: return the value that `node` stands for, with its tensors looked up."""
    if isinstance(node, list):
        return [_rebuild(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return tensors[content["tensor"]]._array
    if kind == "bytes":
        stored, dtype, shape = content
        return np.frombuffer(tensors[stored["tensor"]]._array, dtype).reshape(shape)
    return {"dict": dict, "tuple": tuple}[kind](_rebuild(content, tensors))
