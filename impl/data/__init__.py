"""The bundled data, and the order in which ranks see it."""

__all__: list[str] = []
