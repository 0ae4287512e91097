"""Element-wise functions of one array."""

import math
from typing import Any

import numpy as np

from impl import backend
from impl.backend import Array
from impl.ops.op import op, without_gradient

_MANY = 4096  # elements, from which a loop of ours is worth loading


@op()
def cast(a: Array, source: np.dtype[Any], target: np.dtype[Any]) -> Array:
    if a.size >= _MANY and a.flags.c_contiguous and {source.char, target.char} == {"e", "f"}:
        convert = backend.of(a).to_half if target == np.float16 else backend.of(a).from_half
        return convert(a.reshape(-1)).reshape(a.shape)
    return a.astype(target, "C" if 0 in a.strides else "K")  # an expanded one has no order to keep


@cast.gradient("a")
def _(grad: Array, source: np.dtype[Any]) -> Array:
    return grad.astype(source, copy=False)


@op()
def neg(a: Array) -> Array:
    return -a


@neg.gradient("a")
def _(grad: Array) -> Array:
    return -grad


@op()
def absolute(a: Array) -> Array:
    return np.abs(a)


@absolute.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad * sign_of(a)


@op()
def reciprocal(a: Array) -> Array:
    return 1 / a


@reciprocal.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return -grad * (result * result)


@op()
def exp(a: Array) -> Array:
    return np.exp(a)


@exp.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return grad * result


@op()
def log(a: Array) -> Array:
    return np.log(a)


@log.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad / a


@op()
def log1p(a: Array) -> Array:
    return np.log1p(a)


@log1p.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad / (a + 1)


@op()
def sqrt(a: Array) -> Array:
    return np.sqrt(a)


@sqrt.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return grad / (2 * result)


@op()
def rsqrt(a: Array) -> Array:
    return 1 / np.sqrt(a)


@rsqrt.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return -0.5 * grad * (result * result * result)


@op()
def root(a: Array, degree: float) -> Array:
    """The last step of a norm or a deviation, which have the gradient 0 at 0."""
    return a ** (1 / degree)


@root.gradient("a")
def _(grad: Array, result: Array, degree: float) -> Array:
    return np.where(result == 0, 0, grad / (degree * result ** (degree - 1)))


@op()
def sin(a: Array) -> Array:
    return np.sin(a)


@sin.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad * np.cos(a)


@op()
def cos(a: Array) -> Array:
    return np.cos(a)


@cos.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return -grad * np.sin(a)


@op()
def erf(a: Array) -> Array:
    return backend.of(a).erf(a)


@erf.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad * (2 / math.sqrt(math.pi) * np.exp(-a * a))


@op()
def stepwise(a: Array, function: Any) -> Array:
    """One of the functions that are flat between their jumps, such as `np.floor`."""
    return function(a)


@stepwise.gradient("a")
def _(grad: Array) -> Array:
    return np.zeros_like(grad)


def sign_of(a: Array) -> Array:
    """0 for NaN, as in torch."""
    return (a > 0).astype(a.dtype) - (a < 0)


isnan = without_gradient("isnan", np.isnan)
isinf = without_gradient("isinf", np.isinf)
isfinite = without_gradient("isfinite", np.isfinite)
bitwise_not = without_gradient("bitwise_not", np.invert)
