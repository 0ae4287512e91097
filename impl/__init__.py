"""rankwise's framework: PyTorch's names and numbers, on NumPy, across Dask workers."""

from impl import autograd, nn, optim
from impl.autograd.mode import enable_grad, is_grad_enabled, no_grad
from impl.autograd.tensor import Tensor
from impl.creation import from_numpy, manual_seed, ones, rand, randn, tensor, zeros
from impl.dtypes import bool_ as bool
from impl.dtypes import dtype, float32, float64, int32, int64, uint8
from impl.serialization import load, save

__version__ = "0.1.0"

__all__ = [
    "Tensor",
    "autograd",
    "bool",
    "dtype",
    "enable_grad",
    "float32",
    "float64",
    "from_numpy",
    "int32",
    "int64",
    "is_grad_enabled",
    "load",
    "manual_seed",
    "nn",
    "no_grad",
    "ones",
    "optim",
    "rand",
    "randn",
    "save",
    "tensor",
    "uint8",
    "zeros",
]
