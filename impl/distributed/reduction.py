"""How ranks' values combine."""

import enum
from collections.abc import Iterable

import numpy as np

from impl.backend import Array


class ReduceOp(enum.Enum):
    SUM = "sum"
    AVG = "avg"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"


UFUNCS: dict[ReduceOp, np.ufunc] = {
    ReduceOp.SUM: np.add,
    ReduceOp.AVG: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
}


def reduce_into(out: Array, parts: Iterable[Array], op: ReduceOp) -> None:
    """Combine two or more parts, in rank order. `out` may be one of the first two."""
    remaining = iter(parts)
    total, count = next(remaining), 1
    for part in remaining:
        total = UFUNCS[op](total, part, out=out)
        count += 1
    if op is ReduceOp.AVG:
        out /= count
