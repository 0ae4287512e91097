"""Optimiser updates, each one pass over a parameter and its state, in torch's arithmetic.

Numbers arrive as Python floats, and each loop narrows them to the weight's type first, or it would
compute in float64.
"""

import numpy as np

from impl.backend.cpu.jit import jit
from impl.backend.dispatch import Array


@jit
def sgd_update(
    weight: Array,
    grad: Array,
    velocity: Array | None,
    lr: float,
    momentum: float,
    dampening: float,
    decay: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    _require_shape(weight, grad)
    if velocity is not None:
        _require_shape(weight, velocity)
    real = weight.dtype.type
    rate, keep, gain, shrink = real(lr), real(momentum), real(1 - dampening), real(decay)
    for i in range(weight.size):
        w, g = weight.flat[i], grad.flat[i]
        if maximize:
            g = -g
        if decay:
            g += shrink * w
        if velocity is not None:
            v = keep * velocity.flat[i] + gain * g
            velocity.flat[i] = v
            g = g + keep * v if nesterov else v
        weight.flat[i] = w - rate * g


@jit
def adam_update(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    highest_square: Array | None,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    decoupled: bool,
    maximize: bool,
) -> None:
    _require_shape(weight, grad)
    _require_shape(weight, mean)
    _require_shape(weight, square)
    if highest_square is not None:
        _require_shape(weight, highest_square)
    real = weight.dtype.type
    rate, correction = real(lr / (1 - beta1**step)), real(np.sqrt(1 - beta2**step))
    gain1, gain2, keep2 = real(1 - beta1), real(1 - beta2), real(beta2)
    floor, shrink, retain = real(eps), real(decay), real(1 - lr * decay)
    for i in range(weight.size):
        w, g = weight.flat[i], grad.flat[i]
        if maximize:
            g = -g
        if decoupled:
            w *= retain
        elif decay:
            g += shrink * w
        m = mean.flat[i] + gain1 * (g - mean.flat[i])
        v = keep2 * square.flat[i] + gain2 * g * g
        mean.flat[i], square.flat[i] = m, v
        if highest_square is not None:
            v = np.maximum(v, highest_square.flat[i])
            highest_square.flat[i] = v
        weight.flat[i] = w - rate * m / (np.sqrt(v) / correction + floor)


@jit
def _require_shape(weight: Array, other: Array) -> None:
    """The loops check no bounds, and state may come from a file."""
    if other.shape != weight.shape:
        raise ValueError("the optimiser's state does not have its parameter's shape")
