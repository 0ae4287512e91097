"""Layers and losses as functions, as in `torch.nn.functional`."""

import numpy as np

from impl.autograd.tensor import Tensor, apply
from impl.backend import Array
from impl.ops import neural, products

__all__ = ["cross_entropy", "linear", "relu"]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, as one node of the graph."""
    x, w = _array("linear", input), weight._array
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise RuntimeError(f"linear: input of shape {x.shape} does not fit weight {w.shape}")
    if x.dtype != w.dtype:
        raise RuntimeError(f"linear: input is {input.dtype} but weight is {weight.dtype}")
    if bias is not None and (bias._array.shape != w.shape[:1] or bias._array.dtype != w.dtype):
        raise RuntimeError(
            f"linear: bias must be {weight.dtype} {w.shape[:1]}, got {bias.dtype} {bias.shape}"
        )
    return apply(products.linear, input, weight, bias)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    if inplace:
        raise NotImplementedError("relu: inplace=True is not supported. Leave it out.")
    _array("relu", input)
    return apply(neural.relu, input)


def cross_entropy(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Softmax cross-entropy of logits (N, C) against class indices (N,)."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"cross_entropy: reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    logits, classes = _array("cross_entropy", input), _array("cross_entropy", target)
    if logits.ndim != 2 or classes.shape != logits.shape[:1]:
        raise ValueError(
            "cross_entropy takes logits (N, C) and class indices (N,), "
            f"got {logits.shape} and {classes.shape}"
        )
    if logits.dtype.kind != "f" or classes.dtype not in (np.int64, np.uint8):
        raise RuntimeError(
            "cross_entropy takes floating-point logits and int64 class indices, "
            f"got {input.dtype} and {target.dtype}"
        )
    return apply(neural.cross_entropy, input, target, ignore_index, reduction)


def _array(function: str, value: Tensor) -> Array:
    if not isinstance(value, Tensor):
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise TypeError(f"{function} takes an impl.Tensor, not {kind}. See impl.from_numpy.")
    return value._array
