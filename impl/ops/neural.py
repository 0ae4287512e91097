"""Activations and losses."""

import numpy as np

from impl import backend
from impl.backend import Array
from impl.ops.op import op


@op()
def relu(a: Array, out: Array | None = None) -> Array:
    return backend.of(a).relu(a, out)


@relu.gradient("a")
def _(grad: Array, result: Array, out: Array | None = None) -> Array:
    return backend.of(grad).relu_gradient(grad, result, out)


@op(extras=("slope",))
def cross_entropy(
    logits: Array, target: Array, ignore_index: int, reduction: str
) -> tuple[Array, Array]:
    """logits (N, C) and target (N,). `slope` (N, C) is the derivative of the result."""
    return backend.of(logits).cross_entropy(logits, target, ignore_index, reduction)


@cross_entropy.gradient("logits")
def _(grad: Array, slope: Array, out: Array | None = None) -> Array:
    return np.multiply(slope, grad[:, None] if grad.ndim else grad, out)
