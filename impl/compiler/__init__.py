"""Record a step once at the dispatch point, and replay it without building a graph."""

__all__: list[str] = []
