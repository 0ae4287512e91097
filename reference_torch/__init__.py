"""The same models and training in plain PyTorch, tuned as an expert would for the CPU."""

__all__: list[str] = []
