"""The arguments that convolution and pooling share."""

import operator
from collections.abc import Sequence

from impl.autograd.shapes import Sizes
from impl.backend.windows import Pair, Window


def pair(value: Sizes, name: str, minimum: int = 1) -> Pair:
    """One number stands for both the height and the width."""
    sizes = tuple(map(operator.index, value if isinstance(value, Sequence) else (value,)))
    if len(sizes) not in (1, 2) or min(sizes) < minimum:
        raise RuntimeError(f"{name} must be one or two integers of {minimum} or more, got {value}")
    return sizes[0], sizes[-1]


def require_images(function: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in (3, 4) or 0 in shape[-3:]:
        raise RuntimeError(f"{function} takes images (N, C, H, W) or (C, H, W), not shape {shape}")


def require_fit(function: str, shape: tuple[int, ...], window: Window) -> None:
    require_images(function, shape)
    if min(window.positions(shape)) < 1:
        raise RuntimeError(
            f"{function}: a kernel of {window.size} does not fit images of {shape[-2:]}"
        )
