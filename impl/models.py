"""The models that experiment files name."""

import itertools
import math
from collections.abc import Sequence

from impl import nn


def mlp(input_shape: Sequence[int], num_classes: int, hidden: Sequence[int]) -> nn.Sequential:
    """Flatten, then Linear layers with ReLU between them."""
    widths = [math.prod(input_shape), *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], num_classes))


def cnn(input_shape: Sequence[int], num_classes: int) -> nn.Sequential:
    """Two rounds of convolution and pooling, then two Linear layers."""
    if len(input_shape) != 3 or min(input_shape[1:]) < 16:
        raise ValueError(f"cnn needs images of 16 x 16 or more, not samples of shape {input_shape}")
    height, width = (((side - 4) // 2 - 4) // 2 for side in input_shape[1:])
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 8, 5),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Conv2d(8, 16, 5),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * height * width, 64),
        nn.ReLU(),
        nn.Linear(64, num_classes),
    )
