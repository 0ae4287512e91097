"""Tensors, the graph that their ops leave behind, and the engine that runs it backward."""

from impl.autograd import tensor  # noqa: F401  (first, since the others are parts of it)
from impl.autograd.checking import gradcheck
from impl.autograd.function import Function
from impl.autograd.passes import backward, grad

__all__ = ["Function", "backward", "grad", "gradcheck"]
