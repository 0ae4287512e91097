"""Checks of the numbers that are given as arguments."""

import numbers
from typing import Any


def is_number(value: Any) -> bool:
    """Tell whether `value` is a real number. A bool does not count as one."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_int(value: Any, lowest: int = 1) -> bool:
    """Tell whether `value` is an integer of at least `lowest`. A bool does not count as one."""
    return is_number(value) and isinstance(value, numbers.Integral) and int(value) >= lowest


def check_int(name: str, value: Any, lowest: int = 1, otherwise: str = "") -> int:
    """Return the argument `name` as an int, or raise ValueError unless it is `lowest` or more.

    `otherwise` is added to the message, to name any other values that the caller accepts.
    """
    if not is_int(value, lowest):
        raise ValueError(
            f"{name} must be a whole number, {lowest} or more{otherwise}, got {value!r}"
        )
    return int(value)
