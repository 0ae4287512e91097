"""torch's rules for dimensions and sizes."""

import operator
from collections.abc import Sequence
from typing import Any

Sizes = int | Sequence[int]


def position(dim: int, ndim: int) -> int:
    """A dimension counted from the front. A 0-d tensor accepts 0 and -1, as in torch."""
    ndim = ndim or 1
    if not -ndim <= dim < ndim:
        raise IndexError(f"dimension {dim} is out of range: expected {-ndim} to {ndim - 1}")
    return dim % ndim


def as_shape(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        sizes = tuple(sizes[0])
    return tuple(map(operator.index, sizes))


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)
