"""The names of the places where a tensor can live."""

import re
import threading
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, init=False, repr=False)
class device:
    type: str
    index: int | None

    def __init__(self, type: "str | int | device", index: int | None = None) -> None:
        """A number alone is that of a GPU."""
        text = f"cuda:{type}" if isinstance(type, int) else str(type)
        text += "" if index is None else f":{index}"
        if not (named := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", text)):
            raise RuntimeError(f'{text!r} is not a device. Give "cpu", "cuda" or "cuda:1".')
        object.__setattr__(self, "type", named[1])
        object.__setattr__(self, "index", int(named[2]) if named[2] else None)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device({str(self)!r})"


CPU = device("cpu")
Device: TypeAlias = device | str | int | None


class _Thread(threading.local):
    local_rank = 0  # set by the launcher: it decides which GPU "cuda" means


this_thread = _Thread()
