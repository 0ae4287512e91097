"""Record a step once at the dispatch point, and replay it without building a graph."""

from impl.compiler.compiled import CompiledStep, EagerWarning, compile

__all__ = ["CompiledStep", "EagerWarning", "compile"]
