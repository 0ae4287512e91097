"""What the normalisation layers share: standardising, and then scaling and shifting."""

import math

from impl.autograd.methods.operands import as_non_view
from impl.autograd.shapes import Sizes
from impl.autograd.tensor import Tensor, apply
from impl.nn import init
from impl.nn.module import Module, Parameter
from impl.ops import normalisation


def standardise(
    input: Tensor,
    first: int,
    last: int,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Standardise `input`, with separate statistics for each index into `shape[first:last]`.

    The statistics are taken over all other dimensions. `weight` and `bias` have one value for each
    such index. Returns the result, the means and the variances. The last two have no gradient.
    """
    shape = input._array.shape
    dim_groups = (shape[:first], shape[first:last], shape[last:])
    values = input.contiguous().view([math.prod(sizes) for sizes in dim_groups])
    mean, variance = apply(normalisation.moments, values)
    result = apply(normalisation.standardise, values, mean, (variance + eps).rsqrt(), weight, bias)
    return as_non_view(result.view(shape)), mean, variance


def affine_transform(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sizes) -> Tensor:
    """Return `x * weight + bias`, with both viewed as `shape`. Either may be None."""
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


class _Norm(Module):
    """The base of the normalisation layers, which have an optional weight and bias."""

    weight: Parameter | None
    bias: Parameter | None

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros, where the layer has them."""
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)

    def _add_affine(self, one: Tensor, has_weight: bool, has_bias: bool) -> None:
        """Register `one`, a tensor of ones, as the weight, and zeros like it as the bias."""
        self.register_parameter("weight", Parameter(one) if has_weight else None)
        self.register_parameter("bias", Parameter(one - 1) if has_bias else None)
