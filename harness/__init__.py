"""Runs experiments on both frameworks: experiment file -> plan -> runs -> tables -> report."""

from typing import TYPE_CHECKING, Any

from harness.errors import InputError

if TYPE_CHECKING:
    from harness.notebook import Tables, load_results, run_experiment

__all__ = ["InputError", "Tables", "load_results", "run_experiment"]


def __getattr__(name: str) -> Any:
    """Workers import this package too, and have no use for pandas."""
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    from harness import notebook

    return getattr(notebook, name)


def __dir__() -> list[str]:
    return __all__
