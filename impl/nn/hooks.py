"""A module's call, when it has hooks."""

from collections.abc import Callable, Sequence
from typing import Any

from impl.autograd.function import Function
from impl.autograd.mode import is_grad_enabled
from impl.autograd.tensor import Tensor

Grads = tuple[Tensor | None, ...]


class CallHooks:
    def __init__(self) -> None:
        self.before: dict[int, Callable[..., Any]] = {}
        self.after: dict[int, Callable[..., Any]] = {}
        self.backward: dict[int, Callable[..., Any]] = {}

    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in list(self.before.values()):  # a hook may remove itself
            if (changed := hook(module, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        watch = None
        if self.backward and is_grad_enabled():
            watch = _BackwardWatch(module, list(self.backward.values()), args)
            args = _tapped(args, watch.at_inputs)
        output = module.forward(*args, **kwargs)
        for hook in list(self.after.values()):
            if (changed := hook(module, args, output)) is not None:
                output = changed
        if watch is None:
            return output
        if not isinstance(output, Tensor | tuple):
            raise TypeError("a backward hook needs a module that returns a tensor or a tuple")
        if isinstance(output, Tensor):
            return _tapped([output], watch.at_outputs)[0]
        return getattr(output, "_make", tuple)(_tapped(output, watch.at_outputs))


class _BackwardWatch:
    """Holds one call's output gradients until those of its inputs are known."""

    def __init__(self, module: Any, hooks: list[Callable[..., Any]], args: Sequence[Any]) -> None:
        self._module, self._hooks = module, hooks
        self._inputs, self._reaches_inputs = len(args), any(map(_wants_gradient, args))
        self._of_outputs: Grads = ()

    def at_outputs(self, grads: Grads) -> Grads:
        self._of_outputs = grads
        if not self._reaches_inputs:
            self.at_inputs((None,) * self._inputs)
        return grads

    def at_inputs(self, grads: Grads) -> Grads:
        for hook in self._hooks:
            if (changed := hook(self._module, grads, self._of_outputs)) is not None:
                grads = tuple(changed)
        self._of_outputs = ()
        return grads


class _Tap(Function):
    """The identity, which passes the gradients through a function."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.listener = args[0]
        ctx.set_materialize_grads(False)
        return args[1:]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.listener(grads)


def _tapped(values: Sequence[Any], listener: Callable[[Grads], Grads]) -> tuple[Any, ...]:
    taps = _Tap.apply(listener, *(each if _wants_gradient(each) else None for each in values))
    return tuple(each if tap is None else tap for each, tap in zip(values, taps, strict=True))


def _wants_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
