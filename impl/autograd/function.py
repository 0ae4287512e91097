"""Ops with a user's own backward."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from impl import dtypes
from impl.autograd import views
from impl.autograd.graph import Delivery, Edge, Needed, Node, Version
from impl.autograd.mode import grad_mode, no_grad
from impl.autograd.shapes import broadcasts_to
from impl.autograd.tensor import Tensor, wrap
from impl.backend.dispatch import Array, capture, dispatch_opaque, require_eager
from impl.backend.memory import full
from impl.devices import device

_Form = tuple[np.dtype[Any], tuple[int, ...], device]


class FunctionCtx:
    """Carries values from a `Function`'s forward to its backward. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        if not all(each is None or isinstance(each, Tensor) for each in tensors):
            raise TypeError("save_for_backward takes tensors. Set other values as ctx attributes.")
        self.saved_tensors = tuple(map(_as_it_is_now, tensors))

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Name the inputs that forward changed in place. It must return them."""
        self._dirty = tensors
        for each in tensors:
            each._version.count += 1

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Whether backward gets zeros, or None, for an output that was not used."""
        self._materialize = value


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *grads)`; call `apply`.

    With a static `setup_context(ctx, inputs, output)`, forward takes no `ctx`. A recording holds
    forward and backward as one opaque call each.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        raise NotImplementedError("a Function needs a static forward(ctx, *args)")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError("a Function needs a static backward(ctx, *grads)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if setup_context := getattr(cls, "setup_context", None):
            args = _with_defaults(cls.forward, args, kwargs)
        elif kwargs:
            raise TypeError(f"{cls.__name__}.apply takes no keywords. Pass them by position.")
        ctx = FunctionCtx(tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args))
        returned: list[Any] = []

        @no_grad()
        def forward(*values: Any) -> tuple[Any, ...]:
            inputs = tuple(map(_rewrap, args, values))
            if setup_context:
                returned[:] = [cls.forward(*inputs)]
                setup_context(ctx, inputs, returned[0])
            else:
                returned[:] = [cls.forward(ctx, *inputs)]
            return tuple(getattr(each, "_array", None) for each in _as_tuple(returned[0]))

        for each in (cls, *args):
            if not isinstance(each, Tensor):
                capture(each)
        arrays = dispatch_opaque(forward, *map(_unwrap, args))
        raw, node = _as_tuple(returned[0]), None
        if not all(isinstance(each, Tensor | None) for each in raw):
            require_eager(f"gets a Python value from {cls.__name__}")
        if grad_mode.value and any(ctx.needs_input_grad):
            node = _FunctionNode(cls, ctx, args, raw)
        if not all(_among(each, args) and _among(each, raw) for each in ctx._dirty):
            raise RuntimeError(f"{cls.__name__}: a dirty tensor must be an input, and be returned")
        versions = [each._version for each in (*args, *raw) if isinstance(each, Tensor)]
        outputs = tuple(
            each if array is None else _output(each, array, index, node, ctx, versions)
            for index, (each, array) in enumerate(zip(raw, arrays, strict=True))
        )
        ctx._dirty = ctx._constant = ()  # or they would hold the node that holds them
        return outputs if isinstance(returned[0], tuple) else outputs[0]


def _with_defaults(forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    bound = inspect.signature(forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def _output(
    raw: Tensor,
    array: Array,
    index: int,
    node: Node | None,
    ctx: FunctionCtx,
    versions: list[Version],
) -> Tensor:
    """What the caller gets for `raw`. `versions` are those of all the inputs and outputs."""
    result = wrap(array, raw._version)
    if node and result.is_floating_point() and not _among(raw, ctx._constant):
        result._attach(node, index)
    if _among(raw, ctx._dirty):
        if node:
            views.require_rewritable(raw)
            views.rewrite(raw, result)
        return raw
    if versions.count(raw._version) > 1:  # a change to the other would bypass the user's backward
        result._view = views.View(raw, None, (), raw._version.rewrites)
    return result


class _FunctionNode(Node):
    steps: list[tuple[Edge, _Form]]

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        args: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        inputs = itertools.compress(args, ctx.needs_input_grad)
        saved = [each for each in ctx.saved_tensors if each is not None]
        super().__init__(
            function.__name__,
            [(each._edge, each._form()) for each in inputs],
            [(each._version, each._version.count) for each in saved],
        )
        self.outputs = len(outputs)
        self._function, self._ctx = function, ctx
        self._output_forms = [out._form() if isinstance(out, Tensor) else None for out in outputs]

    def backward(self, grads: Sequence[Array | None], needed: Needed) -> Iterator[Delivery]:
        forms = [form for _, form in self.steps]
        results = dispatch_opaque(self._call_backward, forms, *grads)
        for (edge, _), grad in zip(self.steps, results, strict=True):
            if grad is not None and (needed is None or edge[0] in needed):
                yield edge, grad, False

    def release(self) -> None:
        self.released, self._ctx.saved_tensors = True, ()

    def _call_backward(self, forms: list[_Form], *grads: Array | None) -> tuple[Array | None, ...]:
        given = map(self._given, grads, self._output_forms)
        with no_grad():
            returned = _as_tuple(self._function.backward(self._ctx, *given))
        needs = self._ctx.needs_input_grad
        if len(returned) < len(needs) or any(each is not None for each in returned[len(needs) :]):
            raise RuntimeError(
                f"{self.name}.backward returned {len(returned)} gradients for {len(needs)} "
                "inputs. Return one per input, None where there is none."
            )
        return tuple(map(self._conform, itertools.compress(returned, needs), forms))

    def _given(self, grad: Array | None, form: _Form | None) -> Tensor | None:
        if grad is not None:
            return wrap(grad.copy())  # other nodes may share it, and the user may write to it
        return wrap(full(form[1], form[0], 0, form[2])) if form and self._ctx._materialize else None

    def _conform(self, grad: Any, form: _Form) -> Array | None:
        dtype, shape, place = form
        if grad is None:
            return None
        if not isinstance(grad, Tensor):
            raise TypeError(f"{self.name}.backward returned {type(grad).__name__}, not a tensor")
        if not broadcasts_to(shape, grad.shape):
            raise RuntimeError(
                f"{self.name}.backward returned a gradient of shape {grad.shape} "
                f"for an input of shape {shape}"
            )
        if grad.ndim and grad.device != place:
            raise RuntimeError(
                f"{self.name}.backward returned a gradient on {grad.device} for an input on {place}"
            )
        return grad.to(place, dtypes.of(dtype))._array


def _as_it_is_now(tensor: Tensor | None) -> Tensor | None:
    """An alias that keeps the present history. A later one could lead back here, in a cycle."""
    if tensor is None or (tensor._requires_grad and tensor._grad_fn is None):
        return tensor
    alias = tensor.detach()
    alias._adopt(tensor)
    return alias


def _among(value: Any, others: Sequence[Any]) -> bool:
    return any(value is other for other in others)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _unwrap(value: Any) -> Any:
    return value._array if isinstance(value, Tensor) else value


def _rewrap(arg: Any, value: Any) -> Any:
    """The argument itself, unless a replay has put another array in its place."""
    if isinstance(arg, Tensor) and value is not arg._array:
        return wrap(value).requires_grad_(arg._requires_grad)
    return arg
