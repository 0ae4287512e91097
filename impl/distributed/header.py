"""What a rank says it is doing. Peers compare headers before they trust any payload."""

import os
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

MAX_BYTES = 2048  # room for NumPy's 64 dimensions and a file name

_FRAMEWORK = f"{Path(__file__).parents[1]}{os.sep}"


class Header(NamedTuple):
    sequence: int  # collectives so far in this group, counting from 1
    kind: str
    arguments: str  # dtype, shape, and the root or the reduction
    site: str  # may differ between ranks; only for messages

    @property
    def call(self) -> str:
        return f"{self.kind} #{self.sequence}"

    def encode(self) -> bytes:
        fields = f"{self.sequence}\n{self.kind}\n{self.arguments}\n{self.site}"
        return fields.encode(errors="replace")[:MAX_BYTES]

    @classmethod
    def decode(cls, encoded: bytes) -> "Header":
        sequence, kind, arguments, site = encoded.decode(errors="replace").split("\n", 3)
        return cls(int(sequence), kind, arguments, site)

    def agrees_with(self, other: "Header") -> bool:
        return self[:3] == other[:3]

    def describe(self, beside: "Header") -> str:
        """This call in words, naming the collective only if `beside` is another one."""
        if self.call == beside.call:
            return f"passed {self.arguments} at {self.site}"
        return f"called {self.call} at {self.site}"


def call_site() -> str:
    """The innermost line of the user's own code on this thread's stack."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_FRAMEWORK):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"
