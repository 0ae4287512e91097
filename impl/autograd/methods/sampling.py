"""The random draws that fill a tensor, or that take their probabilities from one."""

from __future__ import annotations

import operator
from types import EllipsisType
from typing import TYPE_CHECKING

from impl import dtypes
from impl.autograd import tensor as core
from impl.autograd.methods.operands import Operand, array_of, as_type
from impl.backend import dispatch
from impl.backend.arrays import Kernel
from impl.ops import sampling
from impl.ops.sampling import Source

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


def uniform_(
    input: Tensor, low: float = 0, /, to: float = 1, *, generator: Source = None
) -> Tensor:
    """Fill this tensor in place with uniform draws between `low` and `to`, and return it."""
    if low > to:
        raise RuntimeError(f"uniform_ cannot draw from {low} to {to}")
    return input.copy_(_draw_like(input, sampling.uniform, generator).mul_(to - low).add_(low))


def normal_(input: Tensor, mean: float = 0, std: float = 1, *, generator: Source = None) -> Tensor:
    """Fill this tensor in place with normal draws of the given `mean` and `std`, and return it."""
    if std < 0:
        raise RuntimeError(f"normal_: std must be 0 or more, got {std}")
    return input.copy_(_draw_like(input, sampling.normal, generator) * std + mean)


def random_(
    input: Tensor,
    *bounds: int | None,
    to: int | EllipsisType | None = ...,
    generator: Source = None,
) -> Tensor:
    """Fill this tensor in place with random whole numbers, and return it.

    Call it as `random_(to)` or `random_(low, to)`. `low` is 0 by default, and `to` is excluded.
    Without `to`, or with None, the draws reach the dtype's largest integer. For floating point,
    that is the last one before the first gap, such as `2**24` for float32. Unlike in torch, a bound
    beyond that is refused.

    Examples:
        >>> set(impl.empty(100).random_(3, 5).tolist())
        {3.0, 4.0}
    """
    given = bounds if to is ... else (*bounds, to)
    low, high = (0, *given)[-2:] if given else (0, None)
    if len(given) > 2 or low is None:
        raise TypeError("random_ takes no bound, (to) or (low, to)")
    least, most = _whole_numbers(input.dtype)
    low, high = operator.index(low), most + 1 if high is None else operator.index(high)
    if not least <= low < high <= most + 1:
        raise RuntimeError(
            f"random_ cannot draw from {low} to below {high}: that must be a range within "
            f"{least} to {most}, the whole numbers of {input.dtype}"
        )
    return input.copy_(_draw_like(input, sampling.integers, generator, low, high))


def bernoulli(input: Tensor, *, generator: Source = None) -> Tensor:
    """Draw 0 or 1 for each element of `input`, which gives the probability of a 1."""
    return core.wrap(dispatch(sampling.bernoulli, array_of(input, "bernoulli"), generator))


def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Source = None) -> Tensor:
    """Fill this tensor in place with draws of 0 or 1, and return it.

    `p` is the probability of a 1: a number, or a tensor that is broadcast to this one's shape.
    """
    chances = as_type(p, dtypes.float64).expand(input.shape)
    return input.copy_(bernoulli(chances, generator=generator))


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Source = None
) -> Tensor:
    """Draw `num_samples` indices, with probabilities in proportion to the weights in `input`.

    `input` is a vector of weights, or a matrix whose rows are sampled separately. The weights must
    not be negative, and need not sum to 1. Without `replacement`, no index comes twice in a row of
    the result.
    """
    weights = array_of(input, "multinomial")
    if weights.ndim not in (1, 2):
        raise RuntimeError(f"multinomial takes a vector or a matrix, not shape {input.shape}")
    if num_samples < 1 or (num_samples > weights.shape[-1] and not replacement):
        raise RuntimeError(f"multinomial cannot draw {num_samples} from {weights.shape[-1]}")
    return core.wrap(dispatch(sampling.multinomial, weights, num_samples, replacement, generator))


def _draw_like(input: Tensor, kernel: Kernel, generator: Source, *args: int) -> Tensor:
    """Return random numbers from `kernel` in `input`'s shape and dtype, always on the host."""
    return core.wrap(dispatch(kernel, input._array.shape, input._array.dtype, generator, *args))


def _whole_numbers(dtype: dtypes.dtype) -> tuple[int, int]:
    """Return the first and the last of the consecutive integers that a dtype holds exactly."""
    if dtype.is_floating_point:
        most = round(2 / dtypes.finfo(dtype).eps)
        return -most, most
    return (0, 1) if dtype is dtypes.bool_ else (dtypes.iinfo(dtype).min, dtypes.iinfo(dtype).max)
