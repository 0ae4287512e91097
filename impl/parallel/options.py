"""How a strategy declares its options, once for Python callers and for experiment files.

An option is a field of the strategy's dataclass. The annotation is its type, and `option` adds its
default, the values that it accepts, and the words that describe those in an error:

    ratio: float = option(0.01, "a fraction above 0 and up to 1", is_fraction)

The harness reads the same fields, so `strategy: {name: topk, ratio: 0.05}` needs no second
declaration. A file can give a `bool`, `int`, `float`, `str`, `Sequence[int]` or `OptimizerFactory`.
"""

from collections.abc import Callable
from dataclasses import Field, field
from typing import Any, TypeVar

from impl import Tensor, optim
from impl.arguments import is_int

T = TypeVar("T")

# In an experiment file, an option of this type is written like the setting `optimizer`.
OptimizerFactory = Callable[[list[Tensor]], optim.Optimizer]


def option(default: T, expected: str, accepts: Callable[[Any], bool]) -> T:
    """Declare a field of a strategy's dataclass as an option whose value is checked.

    Args:
        default: The value if none is given. If that is None, None is always accepted.
        expected: The accepted values in words. They complete "ratio must be ..." in Python, and
            "Give ..." for an experiment file.
        accepts: Tells whether a value, which may be of any type, is accepted.
    """
    return field(default=default, metadata={"expected": expected, "accepts": accepts})


def count_option(default: T) -> T:
    """Declare an option that is an integer of 1 or more."""
    return option(default, "a whole number, 1 or more", is_int)


def check_option(declared: Field[Any], value: Any) -> Any:
    """Return `value`, or raise ValueError if the option `declared` does not accept it."""
    if value is declared.default is None or declared.metadata["accepts"](value):
        return value
    raise ValueError(f"{declared.name} must be {declared.metadata['expected']}, got {value!r}")
