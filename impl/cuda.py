"""torch's questions about GPUs, and its controls for them."""

from impl import generator
from impl.backend import gpus
from impl.backend.dispatch import require_eager
from impl.devices import Device

__all__ = [
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "is_available",
    "manual_seed",
    "manual_seed_all",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "set_device",
    "synchronize",
]


def is_available() -> bool:
    """Whether CuPy is installed, and finds a GPU."""
    return gpus.count() > 0


def device_count() -> int:
    return gpus.count()


def current_device() -> int:
    """The GPU that "cuda" means on this thread. In a job, each rank starts with its own."""
    return gpus.index_of(None)


def set_device(device: Device) -> None:
    gpus.chosen.value = gpus.index_of(device)


def get_device_name(device: Device = None) -> str:
    return gpus.activated(device).name()


def synchronize(device: Device = None) -> None:
    """Wait for all that the GPU has been given. Raises what its kernels have found wrong."""
    require_eager("waits for the GPU")
    gpus.activated(device).synchronize()


def memory_allocated(device: Device = None) -> int:
    """The bytes that tensors take up."""
    return gpus.activated(device).pool().used_bytes() if is_available() else 0


def memory_reserved(device: Device = None) -> int:
    """Those, and the bytes that are kept for reuse. It falls only when they are given back."""
    return gpus.activated(device).pool().total_bytes() if is_available() else 0


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The card's free and total bytes."""
    return gpus.activated(device).free_and_total()


def empty_cache() -> None:
    """Give back the memory that is kept for reuse, on every GPU that has been used."""
    for index in gpus.used():
        gpus.activated(index).pool().free_all_blocks()


def manual_seed(seed: int) -> None:
    """One generator serves all devices. As in torch, this does nothing without a GPU."""
    if is_available():
        generator.manual_seed(seed)


manual_seed_all = manual_seed
