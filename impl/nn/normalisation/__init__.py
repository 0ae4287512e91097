"""Batch, instance, layer, group and RMS normalisation.

The first four subtract a mean and divide by a standard deviation. They differ in which elements
those statistics are taken over. The last only divides, by the root mean square.
"""

from impl.nn.normalisation.channels import (
    BatchNorm1d,
    BatchNorm2d,
    InstanceNorm2d,
    batch_norm,
    counted,
    in_short_batch,
    instance_norm,
)
from impl.nn.normalisation.samples import (
    GroupNorm,
    LayerNorm,
    RMSNorm,
    group_norm,
    layer_norm,
    normalize,
    rms_norm,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "GroupNorm",
    "InstanceNorm2d",
    "LayerNorm",
    "RMSNorm",
    "batch_norm",
    "counted",
    "group_norm",
    "in_short_batch",
    "instance_norm",
    "layer_norm",
    "normalize",
    "rms_norm",
]
