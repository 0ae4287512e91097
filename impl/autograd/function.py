"""Ops with a user's own backward."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from impl.autograd.graph import Delivery, Edge, Node
from impl.autograd.mode import grad_mode, no_grad
from impl.autograd.shapes import broadcasts_to
from impl.autograd.tensor import Tensor, wrap
from impl.backend import Array, dispatch

_Form = tuple[tuple[int, ...], np.dtype[Any]]


class FunctionCtx:
    """Carries values from a `Function`'s forward to its backward. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        if not all(each is None or isinstance(each, Tensor) for each in tensors):
            raise TypeError("save_for_backward takes tensors. Set other values as ctx attributes.")
        self.saved_tensors = tensors


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *grads)`; call `apply`.

    A recording holds each of the two as one opaque call.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        raise NotImplementedError("a Function needs a static forward(ctx, *args)")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError("a Function needs a static backward(ctx, *grads)")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if hasattr(cls, "setup_context"):
            raise NotImplementedError("setup_context is not supported. Take ctx in forward.")
        needs = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        ctx = FunctionCtx(needs)
        returned: Any = None

        def forward(*values: Any) -> tuple[Any, ...]:
            nonlocal returned
            with no_grad():
                returned = cls.forward(ctx, *map(_rewrap, args, values))
            return tuple(map(_unwrap, _as_tuple(returned)))

        dispatch(forward, *map(_unwrap, args))
        outputs = [out.detach() if isinstance(out, Tensor) else out for out in _as_tuple(returned)]
        if grad_mode.enabled and any(needs):
            node = _FunctionNode(cls, ctx, args, outputs)
            for index, out in enumerate(outputs):
                if isinstance(out, Tensor) and out.dtype.is_floating_point:
                    out._attach(node, index)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


class _FunctionNode(Node):
    steps: list[tuple[Edge, np.dtype[Any]]]

    def __init__(
        self, function: type[Function], ctx: FunctionCtx, args: Sequence[Any], outputs: list[Any]
    ) -> None:
        inputs = itertools.compress(args, ctx.needs_input_grad)
        saved = [each for each in ctx.saved_tensors if each is not None]
        super().__init__(
            function.__name__,
            [(each._edge, each._array.dtype) for each in inputs],
            [(each._version, each._version.count) for each in saved],
        )
        self.outputs = len(outputs)
        self._function, self._ctx = function, ctx
        self._output_forms = [
            (out.shape, out._array.dtype) if isinstance(out, Tensor) else None for out in outputs
        ]

    def backward(self, grads: Sequence[Array | None]) -> Iterator[Delivery]:
        forms = [(shape, dtype) for (_, _, shape), dtype in self.steps]
        results = dispatch(self._call_backward, forms, *grads)
        for (edge, _), grad in zip(self.steps, results, strict=True):
            if grad is not None:
                yield edge, grad, False

    def release(self) -> None:
        super().release()
        self._ctx.saved_tensors = ()

    def _call_backward(self, forms: list[_Form], *grads: Array | None) -> tuple[Array | None, ...]:
        # Copies, because other nodes may share these arrays and the user may write to them.
        given = [
            form and wrap(np.zeros(*form) if grad is None else grad.copy())
            for grad, form in zip(grads, self._output_forms, strict=True)
        ]
        with no_grad():
            returned = _as_tuple(self._function.backward(self._ctx, *given))
        needs = self._ctx.needs_input_grad
        if len(returned) < len(needs) or any(each is not None for each in returned[len(needs) :]):
            raise RuntimeError(
                f"{self.name}.backward returned {len(returned)} gradients for {len(needs)} "
                "inputs. Return one per input, None where there is none."
            )
        return tuple(map(self._conform, itertools.compress(returned, needs), forms))

    def _conform(self, grad: Any, form: _Form) -> Array | None:
        shape, dtype = form
        if grad is None:
            return None
        if not isinstance(grad, Tensor):
            raise TypeError(f"{self.name}.backward returned {type(grad).__name__}, not a tensor")
        if not broadcasts_to(shape, grad.shape):
            raise RuntimeError(
                f"{self.name}.backward returned a gradient of shape {grad.shape} "
                f"for an input of shape {shape}"
            )
        return grad._array.astype(dtype, copy=False)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _unwrap(value: Any) -> Any:
    return value._array if isinstance(value, Tensor) else value


def _rewrap(arg: Any, value: Any) -> Any:
    """The argument itself, unless a replay has put another array in its place."""
    return wrap(value) if isinstance(arg, Tensor) and value is not arg._array else arg
