"""What batch, layer and group normalisation share."""

import numpy as np

from impl.backend import Array
from impl.ops.op import Shape, op
from impl.ops.reductions import mean_over


@op()
def standardise(a: Array, mean: Array, scale: Array, dims: Shape) -> Array:
    """`mean` and `scale`, which is 1 / sqrt(variance + eps), are `a`'s own over `dims`.

    They come in as constants, and the gradient accounts for their dependence on `a`.
    """
    result = np.subtract(a, mean, order="C")
    result *= scale
    return result


@standardise.gradient("a")
def _(grad: Array, a: Array, mean: Array, scale: Array, dims: Shape) -> Array:
    standard = standardise.forward(a, mean, scale, dims)  # again, so that the result may change
    along = standard * mean_over(grad * standard, dims, True)
    return (grad - mean_over(grad, dims, True) - along) * scale
