"""Convolution. x is (N, C, H, W), weight (O, C / groups, KH, KW) and the result (N, O, OH, OW)."""

import math

import numpy as np

from impl import backend
from impl.backend import Array
from impl.backend.windows import Window
from impl.ops.op import Shape, op


@op()
def conv2d(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    return backend.of(x).conv2d(x, weight, bias, window, groups)


@conv2d.gradient("x")
def _(grad: Array, x_shape: Shape, weight: Array, window: Window, groups: int) -> Array:
    return backend.of(grad).conv2d_input_gradient(grad, x_shape, weight, window, groups)


@conv2d.gradient("weight")
def _(
    grad: Array,
    x: Array,
    weight_shape: Shape,
    window: Window,
    groups: int,
    out: Array | None = None,
) -> Array:
    return backend.of(grad).conv2d_weight_gradient(grad, x, weight_shape, window, groups, out)


@conv2d.gradient("bias")
def _(grad: Array, out: Array | None = None) -> Array:
    planes = grad.reshape(*grad.shape[:2], math.prod(grad.shape[2:]))
    ones = np.ones_like(grad, shape=planes.shape[2])  # BLAS sums short rows faster than NumPy
    return backend.of(grad).sum_rows(planes @ ones, out)
