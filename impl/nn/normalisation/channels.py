"""Batch and instance normalisation, which can keep running statistics for each channel."""

import math
import warnings
from typing import ClassVar

from impl import dtypes
from impl.autograd.methods.operands import Operand, as_non_view, floats_of
from impl.autograd.mode import no_grad
from impl.autograd.tensor import Tensor
from impl.backend.dispatch import Mode
from impl.creation import tensor, zeros
from impl.devices import Device
from impl.nn.normalisation.base import _Norm, affine_transform, standardise

# A training loop sets this for an epoch's short last batch, of which a rank may get one sample. One
# value has no variance, so it is normalised with the running statistics and leaves them alone.
in_short_batch = Mode("whether the batch is an epoch's short last one", False)
# False on a rank that runs a placeholder batch of weight 0, which `SyncBatchNorm` must leave out.
counted = Mode("whether this rank's samples count", True)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of `input` over the batch, and then scale and shift it.

    `nn.BatchNorm1d` has the formula.

    Args:
        input: A batch `(N, C, ...)`. The other tensors have shape `(C,)`.
        running_mean: The mean that evaluation uses. Training updates it in place, unless it is
            None.
        running_var: The variance that evaluation uses, which is updated likewise.
        weight: A factor for each channel, if any.
        bias: An offset for each channel, if any.
        training: Whether to use the batch's statistics instead of the running ones.
        momentum: How far each running statistic moves towards the batch's, from 0 to 1.
        eps: A number that is added to the variance, to avoid dividing by zero.

    Examples:
        >>> F.batch_norm(impl.tensor([[1.0], [3.0]]), None, None, training=True).round().tolist()
        [[-1.0], [1.0]]
    """
    if floats_of("batch_norm", input).shape == (0,):  # As in torch, shape (0,) passes through.
        return input.clone()
    shape = require_channels(input, running_mean, running_var, weight, bias)
    broadcast_shape = (shape[1], *[1] * len(shape[2:]))
    count = input.numel() // max(1, shape[1])
    is_single_value = training and count == 1 and in_short_batch.value
    if is_single_value and (running_mean is None or running_var is None):
        result = input * 0  # A single value minus its own mean is zero.
    elif is_single_value or not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("batch_norm needs running_mean and running_var outside training")
        centred = input.contiguous() - running_mean.view(broadcast_shape)
        result = centred * (running_var + eps).rsqrt().view(broadcast_shape)
    elif count == 1:
        raise ValueError(
            f"batch_norm needs more than 1 value per channel to train, got {shape}. Each rank and "
            "micro-batch needs two samples of a full batch, so use a larger one."
        )
    elif count == 0:  # An empty batch has no statistics.
        result = input.clone()
    else:
        result, mean, variance = standardise(input, 1, 2, eps, weight, bias)
        update_running_stats(running_mean, running_var, mean, variance, count, momentum)
        return result
    return affine_transform(result, weight, bias, broadcast_shape)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of each sample of `input` `(N, C, ...)`, then scale and shift it.

    The arguments are those of `batch_norm`, with `use_input_stats` for its `training`. The running
    statistics move towards the means of the samples' own.
    """
    shape = require_channels(input, running_mean, running_var, weight, bias, name="instance_norm")
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise RuntimeError("instance_norm needs use_input_stats, or both running statistics")
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if (count := math.prod(shape[2:])) == 1:
        raise ValueError(f"instance_norm needs more than 1 value in a channel, got {shape}")
    result, *moments = standardise(input, 0, 2, eps)
    if input.numel() and not (running_mean is None and running_var is None):
        mean, variance = (each.view(shape[:2]).mean(0) for each in moments)
        update_running_stats(running_mean, running_var, mean, variance, count, momentum)
    return affine_transform(result, weight, bias, (shape[1], *[1] * len(shape[2:])))


def require_channels(
    input: Tensor, *per_channel: Tensor | None, name: str = "batch_norm"
) -> tuple[int, ...]:
    """Return the shape of `input`, after checking that each vector has a value per channel."""
    shape = floats_of(name, input, *per_channel).shape
    if len(shape) < 2 or any(x is not None and x.shape != shape[1:2] for x in per_channel):
        raise RuntimeError(f"{name}: input of shape {shape} does not fit the layer's channels")
    return shape


@no_grad()
def update_running_stats(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    count: int | Tensor,
    momentum: Operand,
) -> None:
    """Move the running statistics towards those of a batch, by the fraction `momentum`.

    `variance` is the biased variance of `count` values. The running variance tracks the unbiased
    one.
    """
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
    if running_var is not None:
        running_var.lerp_(variance * (count / (count - 1)), momentum)


class _ChannelNorm(_Norm):
    """The base of the layers that can keep running statistics for each channel."""

    _ndims: ClassVar[tuple[int, ...]]  # the numbers of dimensions that an input may have
    _repr_fields = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        zero = zeros(num_features, device=device, dtype=dtype)
        self._add_affine(zero + 1, affine, affine)
        count = tensor(0, device=device)
        self.register_buffer("running_mean", zero if track_running_stats else None)
        self.register_buffer("running_var", zero + 1 if track_running_stats else None)
        self.register_buffer("num_batches_tracked", count if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Set the running mean to 0, the running variance to 1 and the count of batches to 0."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Reset the running statistics, the weight and the bias to their initial values."""
        self.reset_running_stats()
        super().reset_parameters()

    def _require_dimensions(self, input: Tensor) -> None:
        """Raise unless `input` has a number of dimensions that this layer takes."""
        if input.ndim not in self._ndims:
            expected = " or ".join(map(str, self._ndims))
            raise ValueError(
                f"{type(self).__name__} takes {expected} dimensions, not {input.shape}"
            )


class _BatchNorm(_ChannelNorm):
    """The base of `BatchNorm1d`, `BatchNorm2d` and `SyncBatchNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel of `input`. In training, update the running statistics too."""
        self._require_dimensions(input)
        momentum: Operand = self.momentum or 0
        if self.training and self.track_running_stats:
            self.num_batches_tracked += 1
            if self.momentum is None:
                momentum = 1 / self.num_batches_tracked.double()
        untracked = self.training and not self.track_running_stats
        mean, variance = (None, None) if untracked else (self.running_mean, self.running_var)
        return self._normalise(input, mean, variance, momentum)

    def _normalise(
        self, input: Tensor, mean: Tensor | None, variance: Tensor | None, momentum: Operand
    ) -> Tensor:
        """Normalise `input`, given the running statistics. `SyncBatchNorm` overrides this."""
        from_batch = self.training or mean is None
        return batch_norm(
            input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps
        )


class BatchNorm1d(_BatchNorm):
    """A layer that standardises each feature over the batch, and learns a scale and a shift.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    Training uses the batch's mean and biased variance, and needs at least two values for each
    feature. Evaluation uses running statistics, which training updates with the unbiased variance:

        running = (1 - momentum) * running + momentum * statistic

    Under data parallelism, each rank sees only its own samples. Use `SyncBatchNorm` for the
    statistics of the global batch.

    Args:
        num_features: C, the number of features or channels.
        eps: A number that is added to the variance, to avoid dividing by zero.
        momentum: The weight of each new batch in the running statistics. With None, they are plain
            means over all batches so far.
        affine: Whether to learn `weight` and `bias`, which start at 1 and 0.
        track_running_stats: Whether to keep running statistics. Without them, evaluation uses the
            batch's too.
        device: The device of the parameters and buffers.
        dtype: The type of the parameters and running statistics.

    Shape:
        The input is `(N, C)` or `(N, C, L)`, and the output has the same shape. The statistics are
        taken over N and L.

    Examples:
        >>> layer = nn.BatchNorm1d(1, momentum=0.5)
        >>> layer(impl.tensor([[1.0], [3.0]])).round().tolist()
        [[-1.0], [1.0]]
        >>> layer.running_mean.tolist()
        [1.0]
    """

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """A layer that standardises each channel of a batch of images, and learns a scale and a shift.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    Training uses the batch's statistics and evaluation uses running ones, as `BatchNorm1d`
    describes.

    Args:
        num_features: C, the number of channels.
        eps: A number that is added to the variance, to avoid dividing by zero.
        momentum: The weight of each new batch in the running statistics. With None, they are plain
            means over all batches so far.
        affine: Whether to learn `weight` and `bias`, which start at 1 and 0.
        track_running_stats: Whether to keep running statistics. Without them, evaluation uses the
            batch's too.
        device: The device of the parameters and buffers.
        dtype: The type of the parameters and running statistics.

    Shape:
        The input is `(N, C, H, W)`, and the output has the same shape. The statistics are taken
        over N, H and W.

    Examples:
        >>> layer = nn.BatchNorm2d(3)
        >>> layer(impl.randn(2, 3, 4, 4)).shape, layer.running_mean.shape
        ((2, 3, 4, 4), (3,))
    """

    _ndims = (4,)


class InstanceNorm2d(_ChannelNorm):
    """A layer that standardises each channel of each image by itself, as in style transfer.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    Samples do not affect each other. By default the layer has no parameters, and training and
    evaluation behave alike.

    Args:
        num_features: C, the number of channels.
        eps: A number that is added to the variance, to avoid dividing by zero.
        momentum: The weight of each new batch in the running statistics. None counts as 0.
        affine: Whether to learn `weight` and `bias`, which start at 1 and 0.
        track_running_stats: Whether to keep running statistics, which evaluation then uses.
        device: The device of the parameters and buffers.
        dtype: The type of the parameters and running statistics.
        bias: False leaves out the bias, and keeps the weight.

    Shape:
        The input is `(N, C, H, W)` or `(C, H, W)`, and the output has the same shape. The
        statistics are taken over H and W.

    Examples:
        >>> nn.InstanceNorm2d(2)(impl.tensor([[[1.0, 3.0]], [[50.0, 10.0]]])).round().tolist()
        [[[-1.0, 1.0]], [[1.0, -1.0]]]
    """

    _ndims = (3, 4)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.bias = None

    def forward(self, input: Tensor) -> Tensor:
        """Normalise each channel of each image. In training, update any running statistics too."""
        self._require_dimensions(input)
        if input.size(-3) != self.num_features and not (self.affine or self.track_running_stats):
            message = f"InstanceNorm2d has {self.num_features} channels, but got {input.shape}"
            warnings.warn(message, stacklevel=3)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        options = self.training or not self.track_running_stats, self.momentum or 0, self.eps
        if input.ndim == 3:
            return as_non_view(instance_norm(input[None], *tensors, *options)[0])
        return instance_norm(input, *tensors, *options)
