"""Torch's older classes for making a tensor of one type, such as `FloatTensor`."""

from typing import TYPE_CHECKING, Any

from impl import dtypes
from impl.autograd.methods.conversion import from_sizes_or_values
from impl.autograd.tensor import Tensor

if TYPE_CHECKING:  # A type checker ignores a metaclass's `__call__`, but must see a tensor.
    TypedTensor = Tensor
else:
    TypedTensor = object


class TensorType(type):
    """The type of these classes. Each makes plain tensors, which count as its instances."""

    dtype: dtypes.dtype
    device = "cpu"

    @property
    def is_cuda(cls) -> bool:
        """Whether the class stands for tensors on a GPU."""
        return cls.device == "cuda"

    def __call__(cls, *args: Any) -> Tensor:
        """Return zeros of the given sizes, or a tensor of the given values."""
        return from_sizes_or_values(cls.__name__, args, cls.dtype, cls.device)

    def __instancecheck__(cls, value: object) -> bool:
        return (
            isinstance(value, Tensor) and value.dtype is cls.dtype and value.is_cuda == cls.is_cuda
        )


class FloatTensor(TypedTensor, metaclass=TensorType):
    """Float32 on the CPU. Call it with values or sizes, or give it to `type` or `isinstance`.

    `impl.cuda` has a class of each of these names for the GPU.

    Examples:
        >>> impl.FloatTensor([1, 2]), impl.FloatTensor(2, 3).shape
        (tensor([1., 2.]), (2, 3))
        >>> isinstance(impl.arange(2).type(impl.FloatTensor), impl.FloatTensor)
        True
    """

    dtype = dtypes.float32


class DoubleTensor(TypedTensor, metaclass=TensorType):
    """Float64 on the CPU. See `FloatTensor`."""

    dtype = dtypes.float64


class HalfTensor(TypedTensor, metaclass=TensorType):
    """Float16 on the CPU. See `FloatTensor`."""

    dtype = dtypes.float16


class LongTensor(TypedTensor, metaclass=TensorType):
    """Int64 on the CPU. See `FloatTensor`."""

    dtype = dtypes.int64


class IntTensor(TypedTensor, metaclass=TensorType):
    """Int32 on the CPU. See `FloatTensor`."""

    dtype = dtypes.int32


class ByteTensor(TypedTensor, metaclass=TensorType):
    """Uint8 on the CPU. See `FloatTensor`."""

    dtype = dtypes.uint8


class BoolTensor(TypedTensor, metaclass=TensorType):
    """Bools on the CPU. See `FloatTensor`."""

    dtype = dtypes.bool_
