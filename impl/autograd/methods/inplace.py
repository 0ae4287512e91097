"""In-place changes. They stay outside the graph, and count against tensors saved for backward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from impl.autograd import tensor as core
from impl.autograd.methods.arithmetic import Operand, as_operand, promoted, scaled
from impl.autograd.mode import grad_mode
from impl.autograd.shapes import broadcasts_to
from impl.backend import Array, dispatch
from impl.backend.dispatch import Kernel

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


def add_(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return _combine(np.add, input, scaled(input, other, alpha))


def sub_(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return _combine(np.subtract, input, scaled(input, other, alpha))


def mul_(input: Tensor, other: Operand) -> Tensor:
    return _combine(np.multiply, input, other)


def div_(input: Tensor, other: Operand) -> Tensor:
    return _combine(np.divide, input, other, floating=True)


def copy_(input: Tensor, src: Operand) -> Tensor:
    dispatch(np.copyto, *_begin(input, as_operand(src)), "unsafe")
    return input


def fill_(input: Tensor, value: Operand) -> Tensor:
    return copy_(input, value)


def zero_(input: Tensor) -> Tensor:
    return copy_(input, 0)


def setitem(input: Tensor, key: Any, value: Operand) -> None:
    if isinstance(key, core.Tensor) and key.ndim:
        raise NotImplementedError("assignment takes integers and slices as its index, not a tensor")
    copy_(input[key], value)


def _combine(ufunc: Kernel, input: Tensor, other: Operand, floating: bool = False) -> Tensor:
    result, other = promoted(input, other, floating)
    if result.dtype._category > input.dtype._category:
        raise RuntimeError(f"a {result.dtype} result cannot be stored in a {input.dtype} tensor")
    target, operand = _begin(input, other)
    dispatch(ufunc, result._array, operand, target)
    return input


def _begin(input: Tensor, other: Operand) -> tuple[Array, Any]:
    """Check that `other` may be written into `input`, count the change, and unwrap both."""
    if grad_mode.enabled and (input.requires_grad or getattr(other, "requires_grad", False)):
        raise RuntimeError(
            "an in-place operation cannot involve a tensor that requires grad. Compute a new "
            "tensor (x = x + y), or update parameters under impl.no_grad()."
        )
    operand: Any = other
    if isinstance(other, core.Tensor):
        if not broadcasts_to(other.shape, input.shape):
            raise RuntimeError(f"shape {other.shape} does not broadcast to {input.shape}")
        operand = other._array
    input._version.count += 1
    return input._array, operand
