"""Fused CPU kernels. Numba compiles each once per kind of array and keeps it on disk."""

from impl.backend.cpu.layers import add_to_rows, cross_entropy, relu, relu_gradient, sum_rows
from impl.backend.cpu.updates import adam_update, sgd_update

__all__ = [
    "adam_update",
    "add_to_rows",
    "cross_entropy",
    "relu",
    "relu_gradient",
    "sgd_update",
    "sum_rows",
]
