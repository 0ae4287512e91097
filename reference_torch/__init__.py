"""The same models and training in plain PyTorch, tuned as an expert would."""

__all__: list[str] = []
