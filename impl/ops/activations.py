"""The ops of the activation functions, softmax among them."""

import math

import numpy as np

from impl import backend
from impl.backend import Array
from impl.backend.graph.fused import elementwise, fused
from impl.backend.memory import as_array, as_contiguous
from impl.ops.op import op
from impl.ops.reductions import sum_over

_DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)  # of the standard normal distribution
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715  # for `gelu_tanh`


@op()
def relu(a: Array, out: Array | None = None) -> Array:
    """Return `max(a, 0)` for each element."""
    return backend.of(a).relu(a, out)


@relu.gradient("a")
def relu_gradient(grad: Array, result: Array, out: Array | None = None) -> Array:
    """Return `grad` where relu's result is positive, and 0 elsewhere."""
    return backend.of(grad).relu_gradient(grad, result, out)


@op()
@elementwise
def leaky_relu(a: Array, slope: Array | float) -> Array:
    """Return `a` where it is positive, and `a * slope` elsewhere. An array of slopes broadcasts."""
    return np.where(a > 0, a, a * slope)


@leaky_relu.gradient("a")
@elementwise
def _(grad: Array, a: Array, slope: Array | float) -> Array:
    return np.where(a > 0, grad, grad * slope)


@leaky_relu.gradient("slope")
@elementwise
def _(grad: Array, a: Array) -> Array:
    return np.where(a > 0, 0, grad * a)


@op()
@elementwise
def tanh(a: Array) -> Array:
    """Return the hyperbolic tangent of each element."""
    return np.tanh(a)


@tanh.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return grad * (1 - result * result)


@op()
@elementwise
def sigmoid(a: Array) -> Array:
    """Return `1 / (1 + exp(-a))` for each element."""
    return 1 / (1 + np.exp(-a))


@sigmoid.gradient("a")
def _(grad: Array, result: Array) -> Array:
    return grad * (1 - result) * result


@op()
@elementwise
def log_sigmoid(a: Array) -> Array:
    """Return `log(sigmoid(a))`, in a form that cannot overflow."""
    return np.minimum(a, 0) - np.log1p(np.exp(-np.abs(a)))


@log_sigmoid.gradient("a")
@elementwise
def _(grad: Array, a: Array) -> Array:
    return grad / (1 + np.exp(a))


@op(extras=("cdf",))
@elementwise
def gelu(a: Array) -> tuple[Array, Array]:
    """Return `a * cdf` and, for the gradient, `cdf`: the standard normal CDF at `a`."""
    cdf = 0.5 + 0.5 * backend.of(a).erf(a * math.sqrt(0.5))
    return as_array(a * cdf), cdf


@gelu.gradient("a")
@elementwise
def _(grad: Array, a: Array, cdf: Array) -> Array:
    return grad * (cdf + a * np.exp(-0.5 * a * a) * _DENSITY_AT_0)


@op(extras=("gate",))
@elementwise
def gelu_tanh(a: Array) -> tuple[Array, Array]:
    """Return the tanh approximation of GELU and, for the gradient, the value of its tanh."""
    gate = np.tanh(_GELU_SCALE * (a + _GELU_CUBIC * a * a * a))
    return as_array(0.5 * a * (1 + gate)), gate


@gelu_tanh.gradient("a")
@elementwise
def _(grad: Array, a: Array, gate: Array) -> Array:
    inner_slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * a * a)
    return grad * 0.5 * (1 + gate + a * (1 - gate * gate) * inner_slope)


@op()
@fused
def softmax(a: Array, dim: int) -> Array:
    """Return `exp(a)`, scaled to sum to 1 along `dim`."""
    powers = np.exp(_minus_max(a, dim))
    return powers / sum_over(powers, (dim,), True)


@softmax.gradient("a")
@fused
def _(grad: Array, result: Array, dim: int) -> Array:
    return (grad - sum_over(grad * result, (dim,), True)) * result


@op()
@fused
def log_softmax(a: Array, dim: int) -> Array:
    """Return `log(softmax(a))` along `dim`, without forming the softmax."""
    shifted = _minus_max(a, dim)
    return shifted - np.log(sum_over(np.exp(shifted), (dim,), True))


@log_softmax.gradient("a")
@fused
def _(grad: Array, result: Array, dim: int) -> Array:
    return grad - np.exp(result) * sum_over(grad, (dim,), True)


def _minus_max(a: Array, dim: int) -> Array:
    """Return `a` minus its maximum along `dim`, so that `exp` of the result cannot overflow."""
    return as_contiguous(a - (a.max(dim, keepdims=True) if a.size else 0))
