"""Element-wise ops of one array."""

import math
from typing import Any

import numpy as np

from impl import backend
from impl.backend import Array
from impl.backend.graph.fused import elementwise, fused
from impl.backend.memory import require_convertible
from impl.ops.op import op, without_gradient

_MANY = 4096  # from this many elements, a float16 cast is worth a generated loop


@op()
def cast(a: Array, source: np.dtype[Any], target: np.dtype[Any]) -> Array:
    """Convert `a` from the dtype `source` to `target`. Its gradient is converted back."""
    if a.size >= _MANY and a.flags.c_contiguous and {source.char, target.char} == {"e", "f"}:
        return _converted(a, target)
    require_convertible(a, target)
    return a.astype(target, "C" if 0 in a.strides else "K")  # "K" suits no expanded array


@fused
def _converted(a: Array, target: np.dtype[Any]) -> Array:
    return a.astype(target)


@cast.gradient("a")
def _(grad: Array, source: np.dtype[Any]) -> Array:
    return grad.astype(source, copy=False)


@op()
def neg(a: Array) -> Array:
    """Return `-a`."""
    return -a


@neg.gradient("a")
def _(grad: Array) -> Array:
    return -grad


@op()
def absolute(a: Array) -> Array:
    """Return the absolute value of each element."""
    return np.abs(a)


@absolute.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad * sign_of(a)


@op()
def reciprocal(a: Array) -> Array:
    """Return `1 / a`."""
    return 1 / a


@reciprocal.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return -grad * (result * result)


@op()
@elementwise
def exp(a: Array) -> Array:
    """Return e raised to each element."""
    return np.exp(a)


@exp.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return grad * result


@op()
@elementwise
def log(a: Array) -> Array:
    """Return the natural logarithm of each element."""
    return np.log(a)


@log.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad / a


@op()
def log2(a: Array) -> Array:
    """Return the logarithm to base 2. Unlike a scaled `log`, it is exact for powers of 2."""
    return np.log2(a)


@log2.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad / (a * math.log(2))


@op()
def log10(a: Array) -> Array:
    """Return the logarithm to base 10."""
    return np.log10(a)


@log10.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad / (a * math.log(10))


@op()
def log1p(a: Array) -> Array:
    """Return `log(1 + a)`, accurately even for tiny `a`."""
    return np.log1p(a)


@log1p.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad / (a + 1)


@op()
def sqrt(a: Array) -> Array:
    """Return the square root of each element."""
    return np.sqrt(a)


@sqrt.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return grad / (2 * result)


@op()
def rsqrt(a: Array) -> Array:
    """Return `1 / sqrt(a)`."""
    return 1 / np.sqrt(a)


@rsqrt.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return -0.5 * grad * (result * result * result)


@op()
@elementwise
def root(a: Array, degree: float) -> Array:
    """Return `a ** (1 / degree)`, as the last step of a norm or a standard deviation.

    Unlike that of `power`, its gradient at 0 is 0, which is what torch gives for those.
    """
    return a ** (1 / degree)


@root.gradient("a")
@elementwise
def _(grad: Array, result: Array, degree: float) -> Array:
    return np.where(result == 0, 0, grad / (degree * result ** (degree - 1)))


@op()
def sin(a: Array) -> Array:
    """Return the sine of each element."""
    return np.sin(a)


@sin.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return grad * np.cos(a)


@op()
def cos(a: Array) -> Array:
    """Return the cosine of each element."""
    return np.cos(a)


@cos.gradient("a")
def _(grad: Array, a: Array) -> Array:
    return -grad * np.sin(a)


@op()
def erf(a: Array) -> Array:
    """Return the Gauss error function of each element."""
    return backend.of(a).erf(a)


@erf.gradient("a")
@elementwise
def _(grad: Array, a: Array) -> Array:
    return grad * (2 / math.sqrt(math.pi) * np.exp(-a * a))


@op()
def stepwise(a: Array, function: Any) -> Array:
    """Apply a function that is flat between its jumps, such as `np.floor`. Its gradient is 0."""
    return function(a)


@stepwise.gradient("a")
def _(grad: Array) -> Array:
    return np.zeros_like(grad)


def sign_of(a: Array) -> Array:
    """Return -1, 0 or 1 for the sign of each element. NaN gives 0, as in torch."""
    return (a > 0).astype(a.dtype) - (a < 0)


isnan = without_gradient("isnan", np.isnan)
isinf = without_gradient("isinf", np.isinf)
isfinite = without_gradient("isfinite", np.isfinite)
bitwise_not = without_gradient("bitwise_not", np.invert)
