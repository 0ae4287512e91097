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
from impl.backend.cpu.normalisation import channel_sums, moments, rescale, standardise_gradient
from impl.backend.cpu.pooling import max_pool, max_pool_gradient, sum_pool, sum_pool_gradient
from impl.backend.cpu.updates import adam_update, sgd_update

__all__ = [
    "adam_update",
    "add_rows_at",
    "add_to_rows",
    "channel_sums",
    "conv2d",
    "conv2d_input_gradient",
    "conv2d_weight_gradient",
    "cross_entropy",
    "erf",
    "max_pool",
    "max_pool_gradient",
    "moments",
    "relu",
    "relu_gradient",
    "rescale",
    "sgd_update",
    "standardise_gradient",
    "sum_pool",
    "sum_pool_gradient",
    "sum_rows",
]
