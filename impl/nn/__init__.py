"""Layers and losses, as in `torch.nn`."""

import importlib
from typing import Any

from impl.nn import functional
from impl.nn.layers import CrossEntropyLoss, Flatten, Linear, ReLU, Sequential
from impl.nn.module import Module, Parameter

__all__ = [
    "CrossEntropyLoss",
    "Flatten",
    "Linear",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "functional",
]


def __getattr__(name: str) -> Any:
    if name == "parallel":  # it lies above this package, so it loads on first use
        return importlib.import_module("impl.nn.parallel")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
