"""Element-wise ops. Both operands have the result's type, or are Python numbers."""

from typing import Any

import numpy as np

from impl.backend import Array
from impl.ops.op import op


@op()
def add(a: Array, b: Array) -> Array:
    return a + b


@add.gradient("a")
@add.gradient("b")
def _(grad: Array) -> Array:
    return grad


@op()
def sub(a: Array, b: Array) -> Array:
    return a - b


@sub.gradient("a")
def _(grad: Array) -> Array:
    return grad


@sub.gradient("b")
def _(grad: Array) -> Array:
    return -grad


@op()
def mul(a: Array, b: Array) -> Array:
    return a * b


@mul.gradient("a")
def _(grad: Array, b: Array) -> Array:
    return grad * b


@mul.gradient("b")
def _(grad: Array, a: Array) -> Array:
    return grad * a


@op()
def div(a: Array, b: Array) -> Array:
    return a / b


@div.gradient("a")
def _(grad: Array, b: Array) -> Array:
    return grad / b


@div.gradient("b")
def _(grad: Array, a: Array, b: Array) -> Array:
    return -grad * (a / b / b)


@op()
def neg(a: Array) -> Array:
    return -a


@neg.gradient("a")
def _(grad: Array) -> Array:
    return -grad


@op()
def power(a: Array, exponent: float) -> Array:
    return a**exponent


@power.gradient("a")
def _(grad: Array, a: Array, exponent: float) -> Array:
    return grad * (exponent * a ** (exponent - 1)) if exponent else np.zeros_like(grad)


@op()
def equal(a: Array, b: Array) -> Array:
    return a == b


@op()
def not_equal(a: Array, b: Array) -> Array:
    return a != b


@op()
def cast(a: Array, source: np.dtype[Any], target: np.dtype[Any]) -> Array:
    return a.astype(target)


@cast.gradient("a")
def _(grad: Array, source: np.dtype[Any]) -> Array:
    return grad.astype(source, copy=False)
