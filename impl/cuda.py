"""Information about the GPUs and control of their memory, as in `torch.cuda`.

The GPUs are reached through CuPy. There are no streams, events or peak statistics. Where a function
takes a `device`, None means the current GPU. `impl.compat` adds `amp`, the classes such as
`FloatTensor`, and `get_rng_state` and `set_rng_state`.
"""

from typing import TYPE_CHECKING

from impl import generator
from impl.backend import gpus
from impl.backend.dispatch import require_eager
from impl.devices import Device

if TYPE_CHECKING:  # `impl.compat` adds these when `impl` is imported.
    from impl.compat.cuda_names import (
        BoolTensor as BoolTensor,
        ByteTensor as ByteTensor,
        DoubleTensor as DoubleTensor,
        FloatTensor as FloatTensor,
        HalfTensor as HalfTensor,
        IntTensor as IntTensor,
        LongTensor as LongTensor,
        amp as amp,
        get_rng_state as get_rng_state,
        get_rng_state_all as get_rng_state_all,
        set_rng_state as set_rng_state,
        set_rng_state_all as set_rng_state_all,
    )

__all__ = [
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "set_device",
    "synchronize",
]


def is_available() -> bool:
    """Return whether CuPy is installed and finds a GPU."""
    return gpus.count() > 0


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Return False, since `impl.bfloat16` exists only on the CPU."""
    return False


def device_count() -> int:
    """Return the number of GPUs that this process can see, which is 0 without CuPy."""
    return gpus.count()


def current_device() -> int:
    """Return the index of the GPU that `"cuda"` means on this thread.

    It is the one that `set_device` chose. Until then, each rank of a job has the GPU of its local
    rank, wrapping round if there are more ranks than GPUs.
    """
    return gpus.index_of(None)


def set_device(device: Device) -> None:
    """Choose the GPU that `"cuda"` means on this thread, by its index or as in `"cuda:1"`."""
    gpus.chosen.value = gpus.index_of(device)


def get_device_name(device: Device = None) -> str:
    """Return the product name of a GPU, by default of the current one."""
    return gpus.activated(device).name()


def synchronize(device: Device = None) -> None:
    """Wait until a GPU, by default the current one, has finished all its work.

    This also raises any error that its kernels have noted, such as an index out of range.
    """
    require_eager("waits for the GPU")
    gpus.activated(device).synchronize()


def memory_allocated(device: Device = None) -> int:
    """Return the bytes of CuPy's memory pool that are in use on a GPU, or 0 without a GPU."""
    return gpus.activated(device).pool().used_bytes() if is_available() else 0


def memory_reserved(device: Device = None) -> int:
    """Return the bytes that CuPy's memory pool holds on a GPU, or 0 without a GPU.

    That is `memory_allocated` plus the memory that is kept for reuse, which `empty_cache` frees.
    """
    return gpus.activated(device).pool().total_bytes() if is_available() else 0


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the free and the total bytes of a GPU's memory, counting all processes."""
    return gpus.activated(device).free_and_total()


def empty_cache() -> None:
    """Free the memory that the pool keeps for reuse, on every GPU that this process has used."""
    for index in gpus.used():
        gpus.activated(index).pool().free_all_blocks()


def manual_seed(seed: int) -> None:
    """Call `impl.manual_seed` if there is a GPU. As in torch, do nothing if there is none.

    One generator serves all devices, so unlike torch's this also seeds the draws on the CPU, and
    `manual_seed_all` is the same function.
    """
    if is_available():
        generator.manual_seed(seed)


manual_seed_all = manual_seed
