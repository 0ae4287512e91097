"""What torch programs ask before they choose a device."""

__all__ = ["is_available"]


def is_available() -> bool:
    """Whether tensors can live on a GPU. The only backend is the CPU's."""
    return False
