"""Optimisers, as in `torch.optim`."""

from impl.optim.adam import Adam
from impl.optim.optimizer import Optimizer
from impl.optim.sgd import SGD

__all__ = ["SGD", "Adam", "Optimizer"]
