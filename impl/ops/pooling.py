"""Pooling over the last two dimensions."""

from impl import backend
from impl.backend import Array
from impl.backend.windows import Regions
from impl.ops.op import op, without_gradient


@op()
def avg_pool(a: Array, regions: Regions, divisors: Array | int) -> Array:
    """`divisors` is one number, or one for each output of an image."""
    sums = backend.of(a).sum_pool(a, regions)
    sums /= divisors
    return sums


@avg_pool.gradient("a")
def _(grad: Array, regions: Regions, divisors: Array | int) -> Array:
    return backend.of(grad).sum_pool_gradient(grad / divisors, regions)


@op(extras=("places",))
def max_pool(a: Array, regions: Regions) -> tuple[Array, Array]:
    return backend.of(a).max_pool(a, regions)


@max_pool.gradient("a")
def _(grad: Array, places: Array, regions: Regions) -> Array:
    return backend.of(grad).max_pool_gradient(grad, places, regions)


argmax_pool = without_gradient(
    "argmax_pool", lambda a, regions: max_pool.forward(a, regions)[1].astype(int)
)
