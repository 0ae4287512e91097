"""Layer, RMS and group normalisation, which treat each sample alone and keep no statistics."""

from impl import dtypes
from impl.autograd.methods.operands import as_non_view, floats_of
from impl.autograd.shapes import Dims, Sizes, as_shape
from impl.autograd.tensor import Tensor
from impl.creation import ones
from impl.devices import Device
from impl.nn import init
from impl.nn.module import Module, Parameter
from impl.nn.normalisation.base import _Norm, affine_transform, standardise


def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise `input` over its last dimensions, and then scale and shift it.

    `normalized_shape` gives the sizes of those dimensions, and is the shape of `weight` and `bias`.
    `nn.LayerNorm` has the formula.
    """
    last = _require_last_sizes("layer_norm", input, normalized_shape, weight, bias)
    result, _, _ = standardise(input, 0, input.ndim - len(last), eps)
    return affine_transform(result, weight, bias, last)


def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide `input` by its root mean square over its last dimensions, and then scale it.

    `normalized_shape` gives the sizes of those dimensions, and is the shape of `weight`.
    `nn.RMSNorm` has the formula.
    """
    last = _require_last_sizes("rms_norm", input, normalized_shape, weight)
    mean_square = input.square().mean(tuple(range(-len(last), 0)), True)
    scale = (mean_square + (dtypes.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return affine_transform(input.contiguous() * scale, weight, None, last)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each sample of `input` `(N, C, ...)` within `num_groups` groups of channels.

    `weight` and `bias` have shape `(C,)`, and scale and shift the result. `nn.GroupNorm` has the
    formula.
    """
    shape = floats_of("group_norm", input, weight, bias).shape
    fits = all(vector is None or vector.shape == shape[1:2] for vector in (weight, bias))
    if len(shape) < 2 or shape[1] % num_groups or not fits:
        raise RuntimeError(f"group_norm: input of shape {shape} does not fit the layer's channels")
    result, _, _ = standardise(input.unflatten(1, (num_groups, -1)), 0, 2, eps)
    return affine_transform(
        as_non_view(result.view(shape)), weight, bias, (shape[1], *[1] * len(shape[2:]))
    )


def normalize(input: Tensor, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Scale the vectors along `dim` of `input` to a `p`-norm of 1.

        y = x / max(norm(x), eps)

    Unlike in torch, `p` must be at least 1.

    Examples:
        >>> F.normalize(impl.tensor([[1.0, 3.0]]), p=1).tolist()
        [[0.25, 0.75]]
    """
    return input / input.norm(p, dim, True).clamp(min=eps)


def _require_last_sizes(
    function: str, input: Tensor, normalized_shape: Sizes, *affine: Tensor | None
) -> tuple[int, ...]:
    """Return `normalized_shape` as a tuple, after checking `input` and `affine` against it."""
    shape, last = floats_of(function, input, *affine).shape, as_shape((normalized_shape,))
    if not last or shape[-len(last) :] != last:
        raise RuntimeError(f"{function}: input of shape {shape} does not end in {last}")
    if any(vector is not None and vector.shape != last for vector in affine):
        raise RuntimeError(f"{function}: a weight or a bias must be of shape {last}")
    return last


class LayerNorm(_Norm):
    """A layer that standardises each sample over its last dimensions, as transformers do.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    The variance is the biased one. Samples do not affect each other, and training and evaluation
    behave alike.

    Args:
        normalized_shape: The sizes of the last dimensions, over which the statistics are taken. It
            is also the shape of `weight` and `bias`.
        eps: A number that is added to the variance, to avoid dividing by zero.
        elementwise_affine: Whether to learn `weight` and `bias`, which start at 1 and 0.
        bias: False leaves out the bias, and keeps the weight.
        device: The device of the parameters.
        dtype: The type of the parameters.

    Shape:
        The input is `(..., *normalized_shape)`, and the output has the same shape.

    Examples:
        >>> nn.LayerNorm(2)(impl.tensor([[1.0, 3.0], [50.0, 10.0]])).round().tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """

    _repr_fields = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        self.normalized_shape = as_shape((normalized_shape,))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        one = ones(self.normalized_shape, device=device, dtype=dtype)
        self._add_affine(one, elementwise_affine, elementwise_affine and bias)

    def forward(self, input: Tensor) -> Tensor:
        """Standardise `input` over its last dimensions, and apply the weight and the bias."""
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """A cheaper `LayerNorm` that subtracts no mean and adds no bias, as in Llama.

        y = x / sqrt(mean(x**2) + eps) * weight

    Args:
        normalized_shape: The sizes of the last dimensions, over which the mean is taken. It is also
            the shape of `weight`.
        eps: A number that is added to the mean. The default is `finfo(x.dtype).eps`.
        elementwise_affine: Whether to learn `weight`, which starts at 1.
        device: The device of the weight.
        dtype: The type of the weight.

    Shape:
        The input is `(..., *normalized_shape)`, and the output has the same shape.

    Examples:
        >>> nn.RMSNorm(4)(impl.tensor([0.0, 0.0, 0.0, 6.0])).round().tolist()
        [0.0, 0.0, 0.0, 2.0]
    """

    _repr_fields = ("normalized_shape", "eps", "elementwise_affine")
    weight: Parameter | None

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        self.normalized_shape = as_shape((normalized_shape,))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        one = ones(self.normalized_shape, device=device, dtype=dtype)
        self.register_parameter("weight", Parameter(one) if elementwise_affine else None)

    def reset_parameters(self) -> None:
        """Set the weight to ones, if the layer has one."""
        if self.weight is not None:
            init.ones_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        """Divide `input` by its root mean square, and apply the weight."""
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """A layer that standardises each sample within groups of neighbouring channels.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    The mean and the biased variance are taken over one group's channels and all their positions.
    Samples do not affect each other, so the result depends neither on the batch size nor on the
    number of ranks.

    Args:
        num_groups: The number of groups. It must divide `num_channels`.
        num_channels: C, the number of channels.
        eps: A number that is added to the variance, to avoid dividing by zero.
        affine: Whether to learn a `weight` and a `bias` for each channel, which start at 1 and 0.
        device: The device of the parameters.
        dtype: The type of the parameters.

    Shape:
        The input is `(N, C, ...)`, and the output has the same shape.

    Examples:
        >>> nn.GroupNorm(2, 4)(impl.tensor([[1.0, 3.0, 50.0, 10.0]])).round().tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """

    _repr_fields = ("num_groups", "num_channels", "eps", "affine")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self._add_affine(ones(num_channels, device=device, dtype=dtype), affine, affine)

    def forward(self, input: Tensor) -> Tensor:
        """Standardise each group of channels of `input`, and apply the weight and the bias."""
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
