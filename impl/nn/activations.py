"""Activation functions, and the layers that wrap them."""

from impl import dtypes
from impl.autograd.methods import reductions, unary
from impl.autograd.methods.inplace import in_place
from impl.autograd.methods.operands import floats_of
from impl.autograd.tensor import Tensor, apply
from impl.creation import zeros
from impl.devices import Device
from impl.nn.init import constant_
from impl.nn.module import Module, Parameter
from impl.ops import activations

_GELUS = {"none": activations.gelu, "tanh": activations.gelu_tanh}


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `max(x, 0)` for each element. With `inplace`, overwrite `input` and return it.

    Examples:
        >>> F.relu(impl.tensor([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """
    return input.relu_() if inplace else unary.relu(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Multiply the negative elements of `input` by `negative_slope`, and keep the others.

    With `inplace`, the result overwrites `input`.
    """
    if inplace:
        return in_place(leaky_relu)(input, negative_slope)
    floats_of("leaky_relu", input)
    return apply(activations.leaky_relu, input, float(negative_slope))


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Multiply the negative elements of `input` by the slopes in `weight`, which get a gradient.

    `weight` holds one slope, or a vector with one for each channel of `input` `(N, C, ...)`.

    Examples:
        >>> F.prelu(impl.tensor([[-2.0, -2.0], [3.0, 3.0]]), impl.tensor([0.5, 0.25])).tolist()
        [[-1.0, -0.5], [3.0, 3.0]]
    """
    shape = floats_of("prelu", input, weight).shape
    if weight.ndim > 1 or (weight.numel() != 1 and weight.shape != shape[1:2]):
        raise RuntimeError(
            f"prelu: weight {weight.shape} must hold one slope, or one for each channel of the "
            f"input {shape}, whose channels are dimension 1"
        )
    slopes = weight.view((weight.numel(), *[1] * len(shape[2:])) if shape else ())
    return apply(activations.leaky_relu, input, slopes)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Multiply each element by the standard normal distribution function at that element.

    `approximate` is `"none"` for the exact function, or `"tanh"` for the formula in `nn.GELU`.
    """
    if approximate not in _GELUS:
        raise RuntimeError(f"gelu: approximate is 'none' or 'tanh', not {approximate!r}")
    floats_of("gelu", input)
    return apply(_GELUS[approximate], input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * sigmoid(x)` for each element. With `inplace`, overwrite `input`."""
    return in_place(silu)(input) if inplace else input * unary.sigmoid(input)


def elu(input: Tensor, alpha: float = 1, inplace: bool = False) -> Tensor:
    """Return `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    With `inplace`, the result overwrites `input`.
    """
    if inplace:
        return in_place(elu)(input, alpha)
    floats_of("elu", input)
    # exp(x) - 1 is 2t / (1 - t) for t = tanh(x / 2), and this form keeps its digits near 0.
    t = (input.clamp(max=0) * 0.5).tanh()
    return input.where(input > 0, t / (1 - t) * (2 * alpha))


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Limit each element to the range from 0 to 6. With `inplace`, overwrite `input`."""
    if inplace:
        return in_place(relu6)(input)
    floats_of("relu6", input)
    # Unlike that of `clamp`, the gradient is 0 at both limits.
    return input.masked_fill(input <= 0, 0).masked_fill(input >= 6, 6)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `relu6(x + 3) / 6` for each element. With `inplace`, overwrite `input`."""
    floats_of("hardsigmoid", input)
    return in_place(hardsigmoid)(input) if inplace else relu6(input + 3) / 6


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * hardsigmoid(x)` for each element. With `inplace`, overwrite `input`."""
    floats_of("hardswish", input)
    return in_place(hardswish)(input) if inplace else input * hardsigmoid(input)


def softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """Return `log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x > threshold`."""
    floats_of("softplus", input)
    scaled = input * beta
    return input.where(scaled > threshold, logsigmoid(-scaled) / -beta)


def logsigmoid(input: Tensor) -> Tensor:
    """Return `log(sigmoid(x))` for each element, without underflow for very negative `x`."""
    floats_of("logsigmoid", input)
    return apply(activations.log_sigmoid, input)


def softmax(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Turn scores into probabilities that sum to 1 along `dim`.

    Args:
        input: The scores.
        dim: The dimension to normalise. If None, it is 0 for an input of 0, 1 or 3 dimensions and 1
            for any other, which is what torch guesses.
        dtype: If given, `input` is converted to this type first.

    Examples:
        >>> F.softmax(impl.zeros(1, 4), dim=1).tolist()
        [[0.25, 0.25, 0.25, 0.25]]
    """
    return reductions.softmax(input, _softmax_dim(input, dim), dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Return the logarithm of `softmax`, computed so that small probabilities do not underflow.

    The arguments are those of `softmax`.
    """
    return reductions.log_softmax(input, _softmax_dim(input, dim), dtype)


def _softmax_dim(input: Tensor, dim: int | None) -> int:
    """Return `dim`, or if it is None, the dimension that torch guesses to hold the classes."""
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim


class _MayBeInPlace(Module):
    """The base of the activations whose only option is `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_MayBeInPlace):
    """The rectifier, which sets negative elements to zero.

        y = max(x, 0)

    Args:
        inplace: Whether to overwrite the input instead of making a new tensor.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> nn.ReLU()(impl.tensor([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        """Set the negative elements of `input` to zero."""
        return relu(input, self.inplace)


class LeakyReLU(Module):
    """A rectifier that scales negative elements down, so that they still get a gradient.

        y = x if x > 0 else negative_slope * x

    Args:
        negative_slope: The factor for negative elements.
        inplace: Whether to overwrite the input instead of making a new tensor.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> nn.LeakyReLU(0.25)(impl.tensor([-2.0, 2.0])).tolist()
        [-0.5, 2.0]
    """

    _repr_fields = ("negative_slope",)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Tensor) -> Tensor:
        """Scale the negative elements of `input` by `negative_slope`."""
        return leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(Module):
    """A `LeakyReLU` that learns its slope, for all channels together or for each of them.

        y = x if x > 0 else weight * x

    Args:
        num_parameters: The number of slopes in `weight`: 1, or C for one in each channel.
        init: The value at which the slopes start.
        device: The device of the weight.
        dtype: The type of the weight.

    Shape:
        The input is `(N, C, ...)`, or of any shape for one slope. The output has the same shape.

    Examples:
        >>> layer = nn.PReLU()
        >>> layer(impl.tensor([-2.0, 2.0])).tolist(), layer.weight.tolist()
        ([-0.5, 2.0], [0.25])
    """

    _repr_fields = ("num_parameters",)

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Device = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(zeros(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        """Scale the negative elements of `input` by the learned slopes."""
        return prelu(input, self.weight)


class GELU(Module):
    """The Gaussian error linear unit, a smooth rectifier that is common in transformers.

        "none":  y = x / 2 * (1 + erf(x / sqrt(2)))
        "tanh":  y = x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))

    Args:
        approximate: Which of the two formulas to use, `"none"` or `"tanh"`.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> round(nn.GELU()(impl.tensor(1.0)).item(), 3)
        0.841
    """

    _repr_fields = ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        """Apply the chosen formula to each element of `input`."""
        return gelu(input, self.approximate)


class SiLU(_MayBeInPlace):
    """The sigmoid linear unit, a smooth rectifier that is also called swish.

        y = x * sigmoid(x)

    Args:
        inplace: Whether to overwrite the input instead of making a new tensor.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> round(nn.SiLU()(impl.tensor(1.0)).item(), 3)
        0.731
    """

    def forward(self, input: Tensor) -> Tensor:
        """Multiply each element of `input` by its sigmoid."""
        return silu(input, self.inplace)


class ELU(Module):
    """The exponential linear unit, a rectifier that levels off smoothly at `-alpha`.

        y = x if x > 0 else alpha * (exp(x) - 1)

    Args:
        alpha: The factor for negative elements.
        inplace: Whether to overwrite the input instead of making a new tensor.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> round(nn.ELU()(impl.tensor(-1.0)).item(), 3)
        -0.632
    """

    _repr_fields = ("alpha",)

    def __init__(self, alpha: float = 1, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Tensor) -> Tensor:
        """Apply the formula to each element of `input`."""
        return elu(input, self.alpha, self.inplace)


class ReLU6(_MayBeInPlace):
    """A rectifier whose output is at most 6, as in MobileNet.

        y = min(max(x, 0), 6)

    Args:
        inplace: Whether to overwrite the input instead of making a new tensor.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> nn.ReLU6()(impl.tensor([-1.0, 2.0, 7.0])).tolist()
        [0.0, 2.0, 6.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        """Limit each element of `input` to the range from 0 to 6."""
        return relu6(input, self.inplace)


class Hardsigmoid(_MayBeInPlace):
    """An approximation of `Sigmoid` by three straight lines.

        y = min(max(x + 3, 0), 6) / 6

    Args:
        inplace: Whether to overwrite the input instead of making a new tensor.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> nn.Hardsigmoid()(impl.tensor([-4.0, 0.0, 4.0])).tolist()
        [0.0, 0.5, 1.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        """Apply the formula to each element of `input`."""
        return hardsigmoid(input, self.inplace)


class Hardswish(_MayBeInPlace):
    """An approximation of `SiLU` that needs no exponential.

        y = x * min(max(x + 3, 0), 6) / 6

    Args:
        inplace: Whether to overwrite the input instead of making a new tensor.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> nn.Hardswish()(impl.tensor([1.5, 4.0])).tolist()
        [1.125, 4.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        """Multiply each element of `input` by its hard sigmoid."""
        return hardswish(input, self.inplace)


class Softplus(Module):
    """A smooth rectifier whose output is positive, as a standard deviation must be.

        y = log(1 + exp(beta * x)) / beta

    Args:
        beta: The sharpness of the bend. A larger value comes closer to `ReLU`.
        threshold: The value of `beta * x` above which the result is `x` itself.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> round(nn.Softplus()(impl.tensor(0.0)).item(), 3)  # log(2)
        0.693
    """

    _repr_fields = ("beta", "threshold")

    def __init__(self, beta: float = 1, threshold: float = 20) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        """Apply the formula to each element of `input`."""
        return softplus(input, self.beta, self.threshold)


class Tanh(Module):
    """The hyperbolic tangent, which squeezes each element into the range from -1 to 1.

        y = (exp(x) - exp(-x)) / (exp(x) + exp(-x))

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> round(nn.Tanh()(impl.tensor(1.0)).item(), 3)
        0.762
    """

    def forward(self, input: Tensor) -> Tensor:
        """Return the hyperbolic tangent of each element of `input`."""
        return unary.tanh(input)


class Sigmoid(Module):
    """The logistic function, which squeezes each element into the range from 0 to 1.

        y = 1 / (1 + exp(-x))

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> nn.Sigmoid()(impl.zeros(2)).tolist()
        [0.5, 0.5]
    """

    def forward(self, input: Tensor) -> Tensor:
        """Return the logistic function of each element of `input`."""
        return unary.sigmoid(input)


class _AlongDim(Module):
    """The base of the activations that normalise along one dimension."""

    _repr_fields = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim


class Softmax(_AlongDim):
    """A layer that turns scores into probabilities, which sum to 1 along one dimension.

        y[i] = exp(x[i]) / sum(exp(x[j]) for each j along dim)

    Do not put it before `CrossEntropyLoss`, which takes the raw scores.

    Args:
        dim: The dimension to normalise. If None, it is 0 for an input of 0, 1 or 3 dimensions and 1
            for any other.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> nn.Softmax(dim=1)(impl.zeros(1, 4)).tolist()
        [[0.25, 0.25, 0.25, 0.25]]
    """

    def forward(self, input: Tensor) -> Tensor:
        """Return the probabilities for the scores in `input`."""
        return softmax(input, self.dim)


class LogSoftmax(_AlongDim):
    """A layer that turns scores into log-probabilities, as `NLLLoss` takes them.

        y[i] = x[i] - log(sum(exp(x[j]) for each j along dim))

    Args:
        dim: The dimension to normalise. If None, it is chosen as in `Softmax`.

    Shape:
        The input has any shape, and the output has the same.

    Examples:
        >>> round(nn.LogSoftmax(dim=0)(impl.zeros(2))[0].item(), 3)  # log(1/2)
        -0.693
    """

    def forward(self, input: Tensor) -> Tensor:
        """Return the log-probabilities for the scores in `input`."""
        return log_softmax(input, self.dim)
