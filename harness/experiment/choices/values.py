"""The types of single values, with the looser spellings that each accepts.

A field's description completes the remedy "Give ..." in an error message.
"""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def _refuse_bool(value: Any) -> Any:
    """Refuse `true` and `false` as numbers, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError
    return value


def _parse_exponent(value: Any) -> Any:
    """Read a quoted number with an exponent, so that `'1e3'` is an integer just as `1e3` is."""
    return float(value) if isinstance(value, str) and "e" in value.lower() else _refuse_bool(value)


def as_list(value: Any) -> Any:
    """Wrap a single value in a list, so that `hidden: 8` means `hidden: [8]`."""
    return value if isinstance(value, list | tuple | None) else [value]


def as_scalar(value: Any) -> Any:
    """Return a list or a dict as JSON, to fit in one column, and other values unchanged."""
    return json.dumps(value) if isinstance(value, tuple | list | dict) else value


def folded(value: Any) -> Any:
    """Return a text in lower case, so that `SGD` means `sgd`, and any other value as it is."""
    return value.lower() if isinstance(value, str) else value


def either(words: Iterable[str]) -> str:
    """Join alternatives for a message, as in "sgd, adam or adamw"."""
    *others, last = words
    return f"{', '.join(others)} or {last}"


Integer = Annotated[int, BeforeValidator(_parse_exponent), Field(lt=2**63)]
Real = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]
Count = Annotated[Integer, Field(ge=1, description="a whole number, 1 or more")]
Amount = Annotated[Real, Field(ge=0, description="a number, 0 or more")]
Beta = Annotated[Real, Field(ge=0, lt=1)]
Fraction = Annotated[Beta, Field(description="a number from 0 to below 1")]
Flag = Annotated[bool, Field(description="true or false")]
Gamma = Annotated[Real, Field(gt=0, le=1, description="a factor above 0 and up to 1")]
AnyCase = BeforeValidator(folded)
OneOrMore = BeforeValidator(as_list)
