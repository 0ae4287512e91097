"""The training loop that runs inside each rank."""

__all__: list[str] = []
