"""Named tensors in safetensors files, which torch reads too. Nothing is ever unpickled."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from impl.autograd.tensor import Tensor
from impl.creation import from_numpy
from impl.files import write_atomically

FORMAT_VERSION = 1
_VERSION_KEY = "rankwise.format"


def save(obj: Mapping[str, Tensor], f: str | os.PathLike[str]) -> None:
    """Write a `state_dict`. The file at `f` is replaced whole or not at all."""
    if not isinstance(obj, Mapping):
        raise TypeError(f"save takes a state_dict, not {type(obj).__name__}")
    for name, value in obj.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise TypeError(f"save takes tensors by name, but {name!r} is {type(value).__name__}")
    # safetensors writes an array's memory as it lies, so it must lie in C order.
    arrays = {name: np.asarray(value.detach().numpy(), order="C") for name, value in obj.items()}
    content = safetensors.numpy.save(arrays, {_VERSION_KEY: str(FORMAT_VERSION)})
    write_atomically(Path(f), content)


def load(f: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Read a safetensors file, ours or another program's."""
    Path(f).open("rb").close()  # the system's own error for a missing file or a folder
    try:
        with safetensors.safe_open(f, "numpy") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, str(FORMAT_VERSION))
            if version != str(FORMAT_VERSION):
                raise ValueError(
                    f"{f} has format version {version}, and this release reads "
                    f"{FORMAT_VERSION}. Upgrade rankwise."
                )
            return {name: from_numpy(file.get_tensor(name)) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{f} is not a whole safetensors file: {error}") from None
    except TypeError as error:
        raise ValueError(f"{f}: {error}") from None
