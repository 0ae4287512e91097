"""What all losses share: their `reduction`, and the base classes of their modules."""

from impl.autograd.tensor import Tensor
from impl.nn.loss_log import note_mean, wants_means
from impl.nn.module import Module

REDUCTIONS = ("mean", "sum", "none")


def reduce(terms: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """Apply `reduction` to a loss's terms, and log a mean if a training loop wants it.

    A mean divides by the sum of `weights` if they are given, and otherwise by the number of terms.
    """
    if valid_reduction(reduction) == "none":
        return terms
    if reduction == "sum":
        return terms.sum()
    if not wants_means():
        return terms.mean() if weights is None else terms.sum() / weights.sum()
    count = terms.numel()
    if weights is None:
        return note_mean(terms.mean() if count else terms.sum(), count, count)
    total = weights.sum()
    return note_mean(terms.sum() / total.where(total != 0, 1), count, total)


def mean_over(total: Tensor, count: int) -> Tensor:
    """Divide the summed loss of `count` samples by that number, and log it as `reduce` does."""
    return note_mean(total / max(count, 1), count, count) if wants_means() else total / count


def valid_reduction(reduction: str, known: tuple[str, ...] = REDUCTIONS) -> str:
    """Return `reduction`, or raise if it is none of the `known` ones."""
    if reduction not in known:
        listed = ", ".join(map(repr, known[:-1]))
        raise ValueError(f"reduction is {listed} or {known[-1]!r}, not {reduction!r}")
    return reduction


class _Loss(Module):
    """The base of the losses, which checks and keeps `reduction`."""

    _reductions: tuple[str, ...] = REDUCTIONS

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = valid_reduction(reduction, self._reductions)


class _WeightedLoss(_Loss):
    """The base of the losses with a `weight`. It is a buffer, so `to` moves it with the loss."""

    weight: Tensor | None

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)
