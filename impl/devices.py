"""Where a tensor lives. Programs may name any device, but tensors exist only on the CPU."""

import re
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, init=False, repr=False)
class device:
    type: str
    index: int | None

    def __init__(self, type: "str | device", index: int | None = None) -> None:
        named = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(type))
        if not named:
            raise RuntimeError(f'{type!r} is not a device. Give "cpu".')
        object.__setattr__(self, "type", named[1])
        object.__setattr__(self, "index", int(named[2]) if named[2] else index)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device({str(self)!r})"


CPU = device("cpu")
Device: TypeAlias = device | str | None


def require_available(wanted: Device) -> None:
    if wanted is not None and device(wanted).type != "cpu":
        raise RuntimeError(f'the device "{wanted}" is not available: rankwise runs on "cpu"')
