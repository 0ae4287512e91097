"""The state of the default random generator as a tensor, as in `torch.random`."""

import numpy as np

from impl import dtypes
from impl.autograd.tensor import Tensor, wrap
from impl.backend.dispatch import require_eager
from impl.generator import manual_seed, thread_generator

__all__ = ["get_rng_state", "initial_seed", "manual_seed", "set_rng_state"]


def get_rng_state() -> Tensor:
    """Return the state of this thread's default generator, as a uint8 tensor of a fixed size.

    Examples:
        >>> state, first = impl.get_rng_state(), impl.rand(3)
        >>> impl.set_rng_state(state)
        >>> impl.equal(impl.rand(3), first)
        True
    """
    require_eager("reads the state of the random generator")
    return wrap(np.frombuffer(thread_generator()._encode(), np.uint8).copy())


def set_rng_state(new_state: Tensor) -> None:
    """Put this thread's default generator into a state that `get_rng_state` has returned.

    A state of torch's is refused, since its generator is of another kind.
    """
    if not (isinstance(new_state, Tensor) and new_state.dtype is dtypes.uint8):
        raise TypeError("set_rng_state takes the uint8 tensor that get_rng_state returns")
    require_eager("sets the state of the random generator")
    thread_generator()._decode(new_state.numpy(force=True).tobytes())


def initial_seed() -> int:
    """Return the seed that this thread's default generator last started from."""
    require_eager("reads the state of the random generator")
    return thread_generator().initial_seed()
