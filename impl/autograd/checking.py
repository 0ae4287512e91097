"""Checking a backward against finite differences."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from impl import dtypes
from impl.autograd.mode import enable_grad
from impl.autograd.passes import grad
from impl.autograd.tensor import Tensor, wrap
from impl.backend import Array


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Whether backward gives the Jacobian of `func(*inputs)` for each input that requires grad."""
    args = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    checked = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    if not checked:
        raise ValueError("gradcheck needs an input that requires grad")
    if any(each.dtype is not dtypes.float64 for each in checked.values()):
        warnings.warn("gradcheck is likely to fail on inputs that are not float64", stacklevel=3)

    def outputs() -> list[Tensor]:
        returned = func(*args)
        tensors = returned if isinstance(returned, tuple | list) else (returned,)
        return [each for each in tensors if isinstance(each, Tensor) and each.is_floating_point()]

    for number, input in checked.items():
        numerical = _by_differences(outputs, input, eps)
        for index, (output, expected) in enumerate(zip(outputs(), numerical, strict=True)):
            actual = _by_backward(output, input)
            if np.allclose(actual, expected, rtol, atol):
                continue
            if not raise_exception:
                return False
            raise RuntimeError(
                f"Jacobian mismatch for output {index} with respect to input {number}.\n"
                f"Finite differences give\n{expected}\nand backward gives\n{actual}"
            )
    return True


def _by_differences(outputs: Callable[[], list[Tensor]], input: Tensor, eps: float) -> list[Array]:
    """Each output's Jacobian (input size, output size). `func` may reach `input` by any route."""
    values = input._array

    def at(place: tuple[int, ...], value: float) -> list[Array]:
        values[place] = value
        return [each.numpy(force=True).astype(np.float64).ravel() for each in outputs()]

    jacobians = [np.zeros((input.numel(), each.numel())) for each in outputs()]
    for element, place in enumerate(np.ndindex(values.shape)):
        original = input.detach()[place].item()
        try:
            above, below = at(place, original + eps), at(place, original - eps)
        finally:
            values[place] = original
        for jacobian, high, low in zip(jacobians, above, below, strict=True):
            jacobian[element] = (high - low) / (2 * eps)
    return jacobians


def _by_backward(output: Tensor, input: Tensor) -> Array:
    jacobian = np.zeros((input.numel(), output.numel()))
    for element in range(output.numel() if output.requires_grad else 0):
        seed = np.zeros(output.shape, output._array.dtype)
        seed.flat[element] = 2  # not 1, which would hide a backward that squares its argument
        given = wrap(seed).to(output.device)
        (found,) = grad(output, input, given, retain_graph=True, materialize_grads=True)
        jacobian[:, element] = found.numpy(force=True).ravel() / 2
    return jacobian
