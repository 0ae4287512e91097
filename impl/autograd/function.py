"""`Function`, the base class of ops whose forward and backward a user writes with tensors."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from impl import devices, dtypes
from impl.autograd import views
from impl.autograd.graph import Delivery, Edge, Needed, Node, Version
from impl.autograd.mode import grad_mode, no_grad
from impl.autograd.shapes import broadcasts_to
from impl.autograd.tensor import Tensor, wrap
from impl.backend.arrays import Array
from impl.backend.dispatch import capture, dispatch_opaque, require_eager
from impl.backend.memory import full

_Spec = tuple[np.dtype[Any], tuple[int, ...], devices.device]  # as from `Tensor._spec`


class FunctionCtx:
    """The `ctx` that carries values from a `Function`'s forward to its backward.

    Save tensors with `save_for_backward`, and set any other value as an attribute.

    Attributes:
        needs_input_grad: For each argument of `apply`, whether it is a tensor that requires grad.
        saved_tensors: The tensors that were given to `save_for_backward`.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for backward, which finds them in `saved_tensors`.

        If one of them is changed in place before then, backward raises.
        """
        if not all(tensor is None or isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError("save_for_backward takes tensors. Set other values as ctx attributes.")
        self.saved_tensors = tuple(map(_snapshot, tensors))

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that forward has changed in place. Forward must also return them."""
        self._dirty = tensors
        for tensor in tensors:
            tensor._version.count += 1

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare the outputs that have no gradient, so that they do not require grad."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether backward gets zeros (the default) or None for an unused output."""
        self._materialize = value


class Function:
    """The base class of an op with a backward of your own.

    Define the static methods `forward(ctx, *args)` and `backward(ctx, *grads)`, and call `apply`.
    If the subclass also has a static `setup_context(ctx, inputs, output)`, forward takes no `ctx`.

    Both run under `no_grad`, so there are no gradients of gradients. `impl.compile` does not look
    inside them: a replay calls forward and backward again, as Python functions.

    Examples:
        >>> class Cube(impl.autograd.Function):
        ...     @staticmethod
        ...     def forward(ctx, x):
        ...         ctx.save_for_backward(x)
        ...         return x**3
        ...
        ...     @staticmethod
        ...     def backward(ctx, grad):
        ...         (x,) = ctx.saved_tensors
        ...         return grad * 3 * x**2
        >>> x = impl.tensor(2.0, requires_grad=True)
        >>> Cube.apply(x).backward()
        >>> x.grad
        tensor(12.)
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        """Compute the output, or a tuple of outputs, from the arguments of `apply`."""
        raise NotImplementedError("a Function needs a static forward(ctx, *args)")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Compute the gradients of the arguments of `apply`, given one for each output.

        Return one value for each argument, with None for those that have no gradient.
        """
        raise NotImplementedError("a Function needs a static backward(ctx, *grads)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` on the arguments, and record the call for the backward pass.

        Keyword arguments are accepted only if the subclass defines `setup_context`.
        """
        if setup_context := getattr(cls, "setup_context", None):
            args = _with_defaults(cls.forward, args, kwargs)
        elif kwargs:
            raise TypeError(f"{cls.__name__}.apply takes no keywords. Pass them by position.")
        ctx = FunctionCtx(tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args))
        # These are read now, because forward may detach an argument or change its shape in place.
        sources = [(x._edge, x._spec()) for x in itertools.compress(args, ctx.needs_input_grad)]
        returned: list[Any] = []

        @no_grad()
        def forward(*values: Any) -> tuple[Any, ...]:
            inputs = tuple(map(_rewrap, args, values))
            if setup_context:
                returned[:] = [cls.forward(*inputs)]
                setup_context(ctx, inputs, returned[0])
            else:
                returned[:] = [cls.forward(ctx, *inputs)]
            return tuple(getattr(value, "_array", None) for value in _as_tuple(returned[0]))

        for value in (cls, *args):
            if not isinstance(value, Tensor):
                capture(value)
        arrays = dispatch_opaque(forward, *map(_unwrap, args))
        raw, node = _as_tuple(returned[0]), None
        if not all(isinstance(value, Tensor | None) for value in raw):
            require_eager(f"gets a Python value from {cls.__name__}")
        if grad_mode.value and sources:
            node = _FunctionNode(cls, ctx, sources, raw)
        if not all(_among(value, args) and _among(value, raw) for value in ctx._dirty):
            raise RuntimeError(f"{cls.__name__}: a dirty tensor must be an input, and be returned")
        versions = [value._version for value in (*args, *raw) if isinstance(value, Tensor)]
        outputs = tuple(
            value if array is None else _connect_output(value, array, index, node, ctx, versions)
            for index, (value, array) in enumerate(zip(raw, arrays, strict=True))
        )
        ctx._dirty = ctx._non_differentiable = ()  # they hold the node, which holds ctx: a cycle
        return outputs if isinstance(returned[0], tuple) else outputs[0]


def _with_defaults(forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments of a call to `forward` by position, with its defaults filled in."""
    bound = inspect.signature(forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def _connect_output(
    raw: Tensor,
    array: Array,
    index: int,
    node: Node | None,
    ctx: FunctionCtx,
    versions: list[Version],
) -> Tensor:
    """Return the tensor that the caller gets for `raw`, output number `index` of forward.

    It holds `array`, and has `node` as its history if it is differentiable. An input that was
    marked dirty is returned itself. `versions` are those of all the inputs and outputs, and show
    whether `raw` shares memory with another of them.
    """
    result = wrap(array, raw._version)
    if node and result.is_floating_point() and not _among(raw, ctx._non_differentiable):
        result._attach(node, index)
    if _among(raw, ctx._dirty):
        if node:
            views.require_rewritable(raw)
            views.rewrite(raw, result)
        return raw
    # It shares memory with an input or another output. Mark it as a view that autograd cannot
    # rewrite, since an in-place change to either would bypass the user's backward.
    if versions.count(raw._version) > 1:
        result._view = views.View(raw, None, (), raw._version.rewrites, array.shape)
    return result


class _FunctionNode(Node):
    """The graph's node for one call of a `Function`. It runs the user's backward."""

    inputs: list[tuple[Edge, _Spec]]

    def __init__(
        self,
        function: type[Function],
        ctx: FunctionCtx,
        inputs: list[tuple[Edge, _Spec]],
        outputs: Sequence[Any],
    ) -> None:
        saved = [tensor for tensor in ctx.saved_tensors if tensor is not None]
        super().__init__(
            function.__name__,
            inputs,
            [(tensor._version, tensor._version.count) for tensor in saved],
        )
        self.outputs = len(outputs)
        self._function, self._ctx = function, ctx
        self._output_specs = [out._spec() if isinstance(out, Tensor) else None for out in outputs]

    def backward(self, grads: Sequence[Array | None], needed: Needed) -> Iterator[Delivery]:
        specs = [spec for _, spec in self.inputs]
        results = dispatch_opaque(self._call_backward, specs, *grads)
        for (edge, _), grad in zip(self.inputs, results, strict=True):
            if grad is not None and (needed is None or edge[0] in needed):
                yield edge, grad, False

    def release(self) -> None:
        self.released, self._ctx.saved_tensors = True, ()

    def _call_backward(self, specs: list[_Spec], *grads: Array | None) -> tuple[Array | None, ...]:
        """Call the user's backward, and return the gradients of the inputs that require grad."""
        given = map(self._incoming, grads, self._output_specs)
        with no_grad():
            returned = _as_tuple(self._function.backward(self._ctx, *given))
        needs = self._ctx.needs_input_grad
        if len(returned) < len(needs) or any(grad is not None for grad in returned[len(needs) :]):
            raise RuntimeError(
                f"{self.name}.backward returned {len(returned)} gradients for {len(needs)} "
                "inputs. Return one per input, None where there is none."
            )
        return tuple(map(self._validated, itertools.compress(returned, needs), specs))

    def _incoming(self, grad: Array | None, spec: _Spec | None) -> Tensor | None:
        """Return what the user's backward gets for one output: a copy of `grad`, zeros or None."""
        if grad is not None:
            return wrap(grad.copy())  # other nodes may share it, and the user may write to it
        return wrap(full(spec[1], spec[0], 0, spec[2])) if spec and self._ctx._materialize else None

    def _validated(self, grad: Any, spec: _Spec) -> Array | None:
        """Check a gradient from the user's backward, and give it its input's dtype and device."""
        dtype, shape, device = spec
        if grad is None:
            return None
        if not isinstance(grad, Tensor):
            raise TypeError(f"{self.name}.backward returned {type(grad).__name__}, not a tensor")
        if not broadcasts_to(shape, grad.shape):
            raise RuntimeError(
                f"{self.name}.backward returned a gradient of shape {grad.shape} "
                f"for an input of shape {shape}"
            )
        if grad.ndim and grad.device != device:
            raise RuntimeError(
                f"{self.name}.backward returned a gradient on {grad.device} "
                f"for an input on {device}"
            )
        return grad.to(device, dtypes.of(dtype))._array


def _snapshot(tensor: Tensor | None) -> Tensor | None:
    """Return an alias of `tensor` that keeps its present history. A leaf is returned itself.

    The tensor may later get the Function's node as its history. That node holds the saved tensors,
    so saving the tensor itself would make a reference cycle.
    """
    if tensor is None or (tensor._requires_grad and tensor._grad_fn is None):
        return tensor
    alias = tensor.detach()
    alias._take_history(tensor)
    return alias


def _among(value: Any, others: Sequence[Any]) -> bool:
    """Return whether `value` is one of `others` by identity, since `in` would compare elements."""
    return any(value is other for other in others)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _unwrap(value: Any) -> Any:
    """Return the array of a tensor, and any other value as it is."""
    return value._array if isinstance(value, Tensor) else value


def _rewrap(arg: Any, value: Any) -> Any:
    """Return the argument `arg` of `apply`, or a new tensor if a replay gave it another array."""
    if isinstance(arg, Tensor) and value is not arg._array:
        return wrap(value).requires_grad_(arg._requires_grad)
    return arg
