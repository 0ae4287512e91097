"""`impl.data`, where torch programs look for it."""

from impl.utils import data

__all__ = ["data"]
