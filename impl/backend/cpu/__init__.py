"""Fused CPU kernels. Numba compiles each once per kind of array and keeps it on disk."""

from impl.backend.cpu.convolution import conv2d, conv2d_input_gradient, conv2d_weight_gradient
from impl.backend.cpu.layers import (
    add_rows_at,
    add_to_rows,
    cross_entropy,
    erf,
    relu,
    relu_gradient,
    sum_rows,
)
from impl.backend.cpu.pooling import max_pool, max_pool_gradient, sum_pool, sum_pool_gradient
from impl.backend.cpu.updates import adam_update, sgd_update

__all__ = [
    "adam_update",
    "add_rows_at",
    "add_to_rows",
    "conv2d",
    "conv2d_input_gradient",
    "conv2d_weight_gradient",
    "cross_entropy",
    "erf",
    "max_pool",
    "max_pool_gradient",
    "relu",
    "relu_gradient",
    "sgd_update",
    "sum_pool",
    "sum_pool_gradient",
    "sum_rows",
]
