"""Arithmetic with broadcasting and torch's type promotion."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np

from impl import dtypes
from impl.autograd import tensor as core
from impl.ops import arithmetic, products
from impl.ops.op import Op

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor

Operand: TypeAlias = "Tensor | float"


def add(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return _binary(arithmetic.add, input, scaled(input, other, alpha))


def sub(input: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    return _binary(arithmetic.sub, input, scaled(input, other, alpha))


def rsub(input: Tensor, other: Operand) -> Tensor:
    return _binary(arithmetic.sub, other, input)


def mul(input: Tensor, other: Operand) -> Tensor:
    return _binary(arithmetic.mul, input, other)


def div(input: Tensor, other: Operand) -> Tensor:
    return _binary(arithmetic.div, input, other, floating=True)


def rdiv(input: Tensor, other: Operand) -> Tensor:
    return _binary(arithmetic.div, other, input, floating=True)


def neg(input: Tensor) -> Tensor:
    return core.apply(arithmetic.neg, input)


def power(input: Tensor, exponent: float) -> Tensor:
    if type(as_operand(exponent)) not in (int, float):
        raise NotImplementedError("pow supports only an int or a float as its exponent")
    return _binary(arithmetic.power, input, exponent)


def equal(input: Tensor, other: Operand) -> Tensor:
    return _binary(arithmetic.equal, input, other)


def not_equal(input: Tensor, other: Operand) -> Tensor:
    return _binary(arithmetic.not_equal, input, other)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    if not isinstance(other, core.Tensor):
        raise TypeError(f"matmul takes two tensors, not {type(other).__name__}")
    if input.dtype is not other.dtype:
        raise RuntimeError(f"matmul needs one dtype, got {input.dtype} and {other.dtype}")
    inner = other.shape[-2:][:1]
    if not inner or input.shape[-1:] != inner:
        raise RuntimeError(f"shapes {input.shape} and {other.shape} cannot be multiplied")
    if other.ndim == 1:
        return matmul(input, other[:, None])[..., 0]
    if input.ndim == 1:
        return matmul(input[None], other)[..., 0, :]
    return core.apply(products.matmul, input, other)


def to(input: Tensor, dtype: dtypes.dtype) -> Tensor:
    if input._array.dtype == dtypes.to_numpy(dtype):
        return input
    source = input if dtype.is_floating_point else input.detach()
    return core.apply(arithmetic.cast, source, input._array.dtype, dtype._numpy)


def is_operand(value: object) -> TypeGuard[Operand]:
    return isinstance(value, core.Tensor | int | float | np.ndarray | np.number | np.bool_)


def as_operand(value: Any) -> Any:
    """A tensor or a Python number. NumPy's own would bring NumPy's promotion with them."""
    if not is_operand(value):
        raise TypeError(f"expected a tensor or a number, got {type(value).__name__}")
    if isinstance(value, np.ndarray):
        dtypes.of(value.dtype)
        return core.wrap(value)
    return value.item() if isinstance(value, np.generic) else value


def promoted(a: Operand, b: Operand, floating: bool = False) -> tuple[Any, Any]:
    """Both operands, with tensors cast to the result's type."""
    a, b = as_operand(a), as_operand(b)
    dtype = dtypes.promote(*_weighed(a), *_weighed(b))
    if floating and not dtype.is_floating_point:
        dtype = dtypes.float32
    a, b = (to(each, dtype) if isinstance(each, core.Tensor) else each for each in (a, b))
    return a, b


def scaled(input: Tensor, other: Operand, alpha: float) -> Operand:
    """`other * alpha`, in the type of its sum with `input`."""
    if alpha == 1:
        return other
    input, other = promoted(input, other)
    if isinstance(as_operand(alpha), float) and not input.dtype.is_floating_point:
        raise RuntimeError(f"alpha must be an integer for {input.dtype}, got {alpha}")
    return other * alpha


def _weighed(operand: Operand) -> tuple[dtypes.dtype, int]:
    if isinstance(operand, core.Tensor):
        return operand.dtype, 2 if operand.ndim else 1
    return dtypes.of_number(operand), 0


def _binary(op: Op, a: Operand, b: Operand, floating: bool = False) -> Tensor:
    a, b = promoted(a, b, floating)
    if isinstance(a, core.Tensor) and isinstance(b, core.Tensor):
        sizes = zip(reversed(a.shape), reversed(b.shape), strict=False)
        if any(m != n and 1 not in (m, n) for m, n in sizes):
            raise RuntimeError(f"{op.name}: shapes {a.shape} and {b.shape} do not broadcast")
    return core.apply(op, a, b)
