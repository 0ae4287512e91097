"""Batch normalisation with the statistics of all ranks' samples together."""

import math
from typing import Any

import impl
import impl.distributed as dist
from impl import Tensor, dtypes
from impl.autograd import Function
from impl.autograd.methods.operands import Operand, as_non_view
from impl.autograd.tensor import apply
from impl.devices import Device
from impl.distributed.groups import Group
from impl.nn.module import Module
from impl.nn.normalisation.base import affine_transform
from impl.nn.normalisation.channels import (
    _BatchNorm,
    counted,
    in_short_batch,
    require_channels,
    update_running_stats,
)
from impl.ops import normalisation
from impl.parallel.mesh import all_gather_stacked


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation that trains as it would on the global batch in one process.

    In training, the mean and the variance of each channel are taken over all ranks' samples:

        output = (input - mean) / sqrt(variance + eps) * weight + bias

    Forward and backward each make one all-gather. The ranks' batches may be uneven or empty. In
    eval mode, or with one rank, it is ordinary batch normalisation. Unlike torch's, it also runs on
    the CPU.

    Args:
        num_features: The number of channels, `C`.
        eps: What is added to the variance, to avoid dividing by zero.
        momentum: The weight of each batch in the running statistics. With None, they are plain
            means.
        affine: Whether to learn `weight` and `bias`.
        track_running_stats: Whether to keep running statistics, which eval mode then uses.
        process_group: The ranks whose samples are pooled. By default they are all ranks.
        device: The device of the parameters and buffers.
        dtype: The type of the parameters and running statistics.

    Shape:
        The input is `(N, C, ...)`, with 2 to 5 dimensions. The output has the same shape.

    Examples:
        Each rank has one sample, 0 or 10. Together they have mean 5 and standard deviation 5.

        >>> def work(rank):
        ...     return round(nn.SyncBatchNorm(1)(impl.tensor([[10.0 * rank]])).item(), 3)
        >>> dist.spawn(work, nprocs=2)
        [-1.0, 1.0]
    """

    _ndims = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Group = None,
        device: Device = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Group = None) -> Module:
        """Replace each BatchNorm in a module with a `SyncBatchNorm` that has the very same tensors.

        Args:
            module: The model, which is changed in place, or a single BatchNorm layer.
            process_group: The ranks whose samples the new layers pool.

        Returns:
            The same model, or the new layer if `module` is itself a BatchNorm.

        Examples:
            >>> model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
            >>> type(nn.SyncBatchNorm.convert_sync_batchnorm(model)[1]).__name__
            'SyncBatchNorm'
        """
        converted = module
        if isinstance(module, _BatchNorm):
            converted = cls(module.num_features, process_group=process_group)
            vars(converted).update({**vars(module), "process_group": process_group})
        for name, child in list(vars(module).items()):
            if isinstance(child, Module):
                setattr(converted, name, cls.convert_sync_batchnorm(child, process_group))
        return converted

    def _normalise(
        self, input: Tensor, mean: Tensor | None, variance: Tensor | None, momentum: Operand
    ) -> Tensor:
        """Normalise with all ranks' statistics, and update the running `mean` and `variance`."""
        group = self.process_group
        if not (self.training and dist.is_initialized() and dist.get_world_size(group) > 1):
            return super()._normalise(input, mean, variance, momentum)
        shape = require_channels(input, mean, variance, self.weight, self.bias)
        values = input.contiguous().view(shape[0], shape[1], math.prod(shape[2:]))
        local_count = shape[0] * values.shape[2] * counted.value
        batch_mean, batch_variance, count = _moments(values, local_count, group)
        if local_count < 2 and count[0].item() < 2:
            if in_short_batch.value:
                return super()._normalise(input, mean, variance, momentum)
            raise ValueError("SyncBatchNorm needs more than 1 value per channel, over all ranks")
        update_running_stats(
            mean, variance, batch_mean, batch_variance, count.to(input.dtype), momentum
        )
        scale = (batch_variance + self.eps).rsqrt()
        result = _Standardise.apply(values, batch_mean, scale, count, bool(local_count), group)
        return as_non_view(affine_transform(result, self.weight, self.bias, (-1, 1)).view(shape))


@impl.no_grad()
def _moments(values: Tensor, count: int, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's mean, variance and number of values, over all ranks of `group`.

    `values` is `(N, C, L)`, and `count` is this rank's number of values for each channel. Ranks
    exchange means and variances, because sums of squares would cancel where a mean is large.
    """
    local = values.new_zeros(3, values.shape[1], dtype=impl.float64)
    if count:
        local[:2], local[2] = apply(normalisation.moments, values), count
    means, variances, counts = all_gather_stacked(local, group).unbind(1)
    total = counts.sum(0)
    mean = (counts * means).sum(0) / total
    variance = (counts * (variances + (means - mean) ** 2)).sum(0) / total
    return mean.to(values.dtype), variance.to(values.dtype), total


class _Standardise(Function):
    """Computes `(values - mean) * scale`, with a gradient that accounts for all ranks' values.

    `mean` and `scale` depend on every rank's values, so backward has to communicate too.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        values, mean, scale, ctx.count, ctx.counted, ctx.group = args
        ctx.save_for_backward(values, mean, scale)
        return apply(normalisation.standardise, values, mean, scale, None, None)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,), (values, mean, scale) = grads, ctx.saved_tensors
        standardised = apply(normalisation.standardise, values, mean, scale, None, None)
        local = impl.stack([x.sum((0, 2)) for x in (grad, grad * standardised)]).double()
        means = all_gather_stacked(local, ctx.group).sum(0) / ctx.count
        level, slope = means.to(grad.dtype)[..., None]
        result = (grad - level - standardised * slope) * (scale * ctx.counted)[:, None]
        return result, None, None, None, None, None
