"""The losses that are single ops. `impl/nn/losses/` builds the others from smaller ops."""

import numpy as np

from impl import backend
from impl.backend import Array
from impl.backend.faults import Fault
from impl.ops.op import op

_NO_PROBABILITY = Fault(
    RuntimeError, "binary_cross_entropy takes inputs and targets between 0 and 1"
)


@op(extras=("slope",))
def cross_entropy(
    logits: Array,
    target: Array,
    ignore_index: int,
    reduction: str,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Return the cross-entropy of `logits` (N, C) for the class indices `target` (N,).

    The second result, `slope` (N, C), is the derivative of the loss with respect to the logits, so
    the gradient only has to scale it.
    """
    return backend.of(logits).cross_entropy(logits, target, ignore_index, reduction, out)


@cross_entropy.gradient("logits")
def _(grad: Array, slope: Array, out: Array | None = None) -> Array:
    return backend.of(slope).scale_rows(slope, grad, out)


@op()
def binary_cross_entropy(p: Array, target: Array) -> Array:
    """Return `-(target * log(p) + (1 - target) * log(1 - p))` for each element.

    As in torch, the logarithms are at least -100, and the gradient's divisor is at least 1e-12.
    """
    for values in (p, target):
        backend.of(values).require_within(values, 0, 1, _NO_PROBABILITY)
    return (target - 1) * np.maximum(np.log1p(-p), -100) - target * np.maximum(np.log(p), -100)


@binary_cross_entropy.gradient("p")
def _(grad: Array, p: Array, target: Array) -> Array:
    return grad * (p - target) / np.maximum((1 - p) * p, 1e-12)


@binary_cross_entropy.gradient("target")
def _(grad: Array, p: Array) -> Array:
    return -grad * np.log(p / (1 - p))
