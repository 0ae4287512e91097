"""What the training loop asks of a way to spread the work."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from impl.autograd.tensor import Tensor
from impl.backend import Array

LossFunction = Callable[[Tensor, Tensor], Tensor]  # the mean over a batch


class Samples(NamedTuple):
    """A whole data set, which every rank holds."""

    inputs: Tensor
    labels: Tensor


class Strategy(Protocol):
    """Every rank calls each method with the same arguments."""

    def train_step(self, samples: Samples, batch: Array) -> float:
        """One optimiser step on the samples that `batch` indexes.

        Returns this rank's part of the batch's summed loss. `.grad` is left as the step used it.
        """

    def evaluate(self, samples: Samples) -> tuple[int, int]:
        """Over all ranks: how many samples were classified correctly, and how many were scored."""

    def state_dict(self) -> dict[str, Tensor]:
        """The whole model's weights, under the names that the plain model gives them."""
