"""In-place changes to a tensor.

An in-place call runs the ordinary op, and copies the result into the tensor. It advances the
tensor's version, so that backward can tell if a saved tensor has changed. If gradients are
involved, the op also becomes part of the history of the tensor, and of all that share its memory.

`squeeze_` and `unsqueeze_` change no values. They give one tensor a new view of its own memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from impl.autograd import tensor as core, views
from impl.autograd.methods.operands import (
    Operand,
    array_of,
    as_operand,
    as_type,
    cast,
    mixed_devices,
    on_device,
)
from impl.autograd.mode import grad_mode
from impl.autograd.shapes import Dims, broadcasts_to, numpy_names
from impl.backend import Array, dispatch
from impl.backend.dispatch import require_eager
from impl.backend.memory import is_writable, overwrite
from impl.ops import layout

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor

P = ParamSpec("P")


def in_place(
    function: Callable[Concatenate[Tensor, P], Tensor], *, saves_input: bool = True
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Return the in-place variant of `function`, which stores the result in its first argument.

    `saves_input` says that the gradients of `function` may read that argument. It is then given a
    clone whenever the call is recorded, because the original is about to be overwritten.
    """

    @functools.wraps(function)
    def changed(input: Tensor, *args: P.args, **options: P.kwargs) -> Tensor:
        keeps_old_values = saves_input and is_recorded(input, *args, *options.values())
        return store(
            input, function(input.clone() if keeps_old_values else input, *args, **options)
        )

    return changed  # type: ignore[return-value]


def copy_(input: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Copy `src` into this tensor in place, and return the tensor.

    `src` is broadcast to its shape, and converted to its dtype and device. `non_blocking` is
    accepted, and changes nothing.
    """
    values = on_device(as_type(src, input.dtype), input.device)
    if not broadcasts_to(values.shape, input.shape):
        raise RuntimeError(f"shape {values.shape} does not broadcast to {input.shape}")
    return store(input, core.apply(layout.assign, input, values))


def fill_(input: Tensor, value: Operand) -> Tensor:
    """Set every element to `value`, a number or a 0-d tensor, in place. Return the tensor."""
    if getattr(as_operand(value), "ndim", 0):
        raise RuntimeError("fill_ takes one value. Use copy_ for several.")
    return copy_(input, value)


def zero_(input: Tensor) -> Tensor:
    """Set every element to zero in place, and return the tensor."""
    return copy_(input, 0)


@numpy_names
def squeeze_(input: Tensor, dim: Dims = None) -> Tensor:
    """Remove dimensions of size 1 in place, as `squeeze` chooses them, and return the tensor.

    See `unsqueeze_` for what that means for views and gradients.

    Examples:
        >>> x = impl.zeros(1, 3, 1)
        >>> x.squeeze_(0) is x, x.shape
        (True, (3, 1))
    """
    return _change_shape(input, lambda former: former.squeeze(dim), "squeeze")


@numpy_names
def unsqueeze_(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1 at position `dim` in place, and return the tensor.

    Other tensors that share its memory keep their shapes. A tensor that keeps a gradient, such as a
    parameter, is refused, and so is a `.grad`. Unlike in torch, that holds under `no_grad` too.

    Examples:
        >>> x = impl.zeros(3)
        >>> x.unsqueeze_(0) is x, x.shape
        (True, (1, 3))
    """
    return _change_shape(input, lambda former: former.unsqueeze(dim), "unsqueeze")


def _change_shape(input: Tensor, change: Callable[[Tensor], Tensor], name: str) -> Tensor:
    """Make `input` become its own view `change(input)`, and return it. `name` is that of `change`.

    The version stays, because what backward has saved is an array, which keeps its shape.
    """
    if is_recorded(input):
        views.require_rewritable(input)
    is_frozen = type(input) is core.Tensor and not input.requires_grad
    if is_frozen and input._leaf and input._leaf.grad is None:
        input._leaf = None  # It kept a gradient once, but no longer does.
    if input._leaf or input._grad_of:  # Its slot, its optimiser's state or its leaf would not fit.
        raise RuntimeError(
            f"{name}_ cannot change the shape of a tensor that keeps a gradient, or of a .grad. "
            f"Use {name}, which returns a view."
        )
    # In a replay, such code gets new tensors, and so could not change those of its caller.
    require_eager(f"calls {name}_ in a hook or a Function", inside_call=True)
    views.replace_by_view(input, change)
    return input


def is_recorded(input: Tensor, *operands: Any) -> bool:
    """Return whether autograd must record an in-place change to `input` from these operands."""
    array_of(input, "an in-place operation")
    tensors = (operand for operand in (input, *operands) if isinstance(operand, core.Tensor))
    return grad_mode.value and (
        views.lineage(input)[-1]._requires_grad or any(operand.requires_grad for operand in tensors)
    )


def store(input: Tensor, result: Tensor) -> Tensor:
    """Overwrite `input` with the values of `result`, give it that history too, and return it."""
    if result.dtype._category > input.dtype._category:
        raise RuntimeError(f"a {result.dtype} result cannot be stored in a {input.dtype} tensor")
    if result._array.shape != input._array.shape:
        raise RuntimeError(f"a result of shape {result.shape} cannot be stored in {input.shape}")
    if result.device != input.device:
        raise mixed_devices("an in-place operation", input.device, result.device)
    result = cast(result, input.dtype)
    if recorded := is_recorded(input, result):
        views.require_rewritable(input)
    dispatch(overwrite, begin_write(input), result._array)
    if recorded and result._requires_grad:
        views.rewrite(input, result)
    return input


def begin_write(input: Tensor) -> Array:
    """Return `input`'s array to be written to, after checking that it can be.

    This advances the tensor's version, so call it once for each change.
    """
    if not is_writable(input._array) and input._array.size:
        raise RuntimeError(
            "this tensor cannot be changed in place: it is expanded, or shares a read-only array. "
            "Change a clone of it."
        )
    version = input._version
    version.count += 1
    if version.is_cut:
        version.rewrites, version.is_cut = version.rewrites + 1, False
    return input._array
