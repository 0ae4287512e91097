"""Tensors, the graph that their ops leave behind, and the engine that runs it backward."""

from impl.autograd.function import Function

__all__ = ["Function"]
