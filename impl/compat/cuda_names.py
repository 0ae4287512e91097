"""The names of `torch.cuda` that `impl.cuda` cannot define, because it lies below `Tensor`."""

from impl import cuda, dtypes
from impl.autograd.tensor import Tensor
from impl.compat import cuda_amp as amp, random
from impl.compat.tensor_types import TensorType, TypedTensor
from impl.devices import Device

__all__ = [
    "BoolTensor",
    "ByteTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "amp",
    "get_rng_state",
    "get_rng_state_all",
    "set_rng_state",
    "set_rng_state_all",
]


class _GpuTensorType(TensorType):
    """The type of the classes that make tensors on a GPU."""

    device = "cuda"


class FloatTensor(TypedTensor, metaclass=_GpuTensorType):
    """Float32 on the current GPU. See `impl.FloatTensor`."""

    dtype = dtypes.float32


class DoubleTensor(TypedTensor, metaclass=_GpuTensorType):
    """Float64 on the current GPU. See `impl.FloatTensor`."""

    dtype = dtypes.float64


class HalfTensor(TypedTensor, metaclass=_GpuTensorType):
    """Float16 on the current GPU. See `impl.FloatTensor`."""

    dtype = dtypes.float16


class LongTensor(TypedTensor, metaclass=_GpuTensorType):
    """Int64 on the current GPU. See `impl.FloatTensor`."""

    dtype = dtypes.int64


class IntTensor(TypedTensor, metaclass=_GpuTensorType):
    """Int32 on the current GPU. See `impl.FloatTensor`."""

    dtype = dtypes.int32


class ByteTensor(TypedTensor, metaclass=_GpuTensorType):
    """Uint8 on the current GPU. See `impl.FloatTensor`."""

    dtype = dtypes.uint8


class BoolTensor(TypedTensor, metaclass=_GpuTensorType):
    """Bools on the current GPU. See `impl.FloatTensor`."""

    dtype = dtypes.bool_


def get_rng_state(device: Device = "cuda") -> Tensor:
    """Return `impl.get_rng_state()`, since one generator serves all devices."""
    return random.get_rng_state()


def set_rng_state(new_state: Tensor, device: Device = "cuda") -> None:
    """Call `impl.set_rng_state`, since one generator serves all devices."""
    random.set_rng_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    """Return a list with `impl.get_rng_state()` for each GPU."""
    return [random.get_rng_state() for _ in range(cuda.device_count())]


def set_rng_state_all(new_states: list[Tensor]) -> None:
    """Call `impl.set_rng_state` with each of the states."""
    for state in new_states:
        random.set_rng_state(state)
