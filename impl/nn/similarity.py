"""The layer that measures how alike two batches of vectors are."""

from impl.autograd.methods.products import cosine_similarity
from impl.autograd.tensor import Tensor
from impl.nn.module import Module


class CosineSimilarity(Module):
    """The cosine of the angle between two vectors: 1 for one direction, and -1 for opposite ones.

        y = sum(x1 * x2) / (max(norm(x1), eps) * max(norm(x2), eps))

    Args:
        dim: The dimension along which the vectors lie.
        eps: The least norm to divide by, so that a vector of zeros gives 0.

    Shape:
        - Inputs: two shapes that broadcast.
        - Output: their common shape without `dim`.

    Examples:
        >>> nn.CosineSimilarity()(impl.eye(2), impl.tensor([[3.0, 0.0], [4.0, 0.0]])).tolist()
        [1.0, 0.0]
    """

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Return the similarity of each vector of `x1` to its counterpart in `x2`."""
        return cosine_similarity(x1, x2, self.dim, self.eps)
