"""`Module`, the base class of layers and models, and `Parameter`, the tensor that it trains.

A module's "members" are its parameters, buffers and child modules. They are plain attributes in its
`__dict__`, found by their type and listed in the order of assignment. So reading one costs no more
than reading any attribute.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from impl import dtypes
from impl.autograd.hooks import RemovableHandle
from impl.autograd.mode import no_grad
from impl.autograd.tensor import Tensor
from impl.backend import gpus
from impl.backend.memory import is_writable
from impl.creation import zeros
from impl.devices import Device
from impl.nn.hooks import CallHooks
from impl.torch_objects import from_torch

T = TypeVar("T")


class Parameter(Tensor):
    """A tensor that a module trains. Assigning it to an attribute adds it to `parameters()`.

    Args:
        data: The initial values. The parameter shares their memory, unless they are expanded or
            read-only, in which case it has a copy.
        requires_grad: Whether backward computes its gradient. False makes it frozen.

    Examples:
        >>> model = nn.Module()
        >>> model.scale, model.constant = nn.Parameter(impl.ones(3)), impl.ones(3)
        >>> [name for name, _ in model.named_parameters()]
        ['scale']
    """

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter takes a tensor, not {type(data).__name__}")
        if not is_writable(data._array):  # Training could not change an expanded tensor.
            data = data.detach().clone()
        self._array, self._version = data._array, data._version
        self.requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class IncompatibleKeys(NamedTuple):
    """The result of `load_state_dict`: the names that only one side has.

    Attributes:
        missing_keys: The module's names that the state dict lacks.
        unexpected_keys: The state dict's names that the module lacks.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base class of all layers and models.

    Subclass it, assign layers and parameters to attributes in `__init__`, and define `forward`.
    Then call the module itself instead of `forward`, so that its hooks run. Unlike in torch,
    calling `super().__init__()` is optional.

    Attributes:
        training: Whether the module is in training mode. `train` and `eval` set it.

    Examples:
        >>> class Residual(nn.Module):
        ...     def __init__(self, width):
        ...         super().__init__()
        ...         self.inner = nn.Linear(width, width)
        ...
        ...     def forward(self, x):
        ...         return x + self.inner(x).relu()
        >>> model = Residual(3)
        >>> model(impl.ones(2, 3)).shape
        (2, 3)
        >>> list(model.state_dict())
        ['inner.weight', 'inner.bias']
    """

    # Private names here are long, to stay clear of those that subclasses choose.
    training = True
    _buffer_is_saved: Mapping[str, bool] = {}  # for each buffer, whether `state_dict` holds it
    # The kind of each buffer, and of each member that has been None, since None does not show it.
    _member_kinds: Mapping[str, type] = {}
    _members_removed = 0
    _call_hooks: CallHooks | None = None
    _repr_fields: tuple[str, ...] = ()  # the attributes that the repr lists

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output. A subclass defines this, with any arguments it likes."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` with these arguments, along with any registered hooks."""
        if self._call_hooks is None:
            return self.forward(*args, **kwargs)
        return self._call_hooks.call(self, args, kwargs)

    # Members

    if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.

        def __getattr__(self, name: str) -> Any:
            """Look `name` up in the ordinary way, for a subclass that calls this as in torch."""
            return object.__getattribute__(self, name)

    def __setstate__(self, state: Any) -> None:
        """Fill a copied or unpickled module.

        Without this method, Python would ask a subclass's `__getattr__` for it while the module is
        still empty. One that forwards to a child would then look for that child without end.
        """
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, value in slots.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute, but let a member be replaced only by None or one of its kind."""
        old = vars(self).get(name)
        kind = self._member_kinds.get(name) if name in vars(self) else None
        if isinstance(old, Parameter | Module):
            kind = Parameter if isinstance(old, Parameter) else Module
        if kind is None:
            if old is None:  # An unregistered None does not reserve a position in the order.
                vars(self).pop(name, None)
        elif value is None:
            self._member_kinds = {**self._member_kinds, name: kind}
        elif not isinstance(value, kind):  # It would silently stop being a member.
            raise TypeError(
                f"{name!r} is a {kind.__name__}, so it cannot become {type(value).__name__}. "
                f"Assign a {kind.__name__} or None."
            )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        """Delete an attribute, and count it if it is a child or a parameter.

        A compiled step watches the values of attributes, but not their order. Removing a member and
        adding it again changes only the order, so the count has to show it.
        """
        if isinstance(vars(self).get(name), Parameter | Module):
            self._members_removed += 1
        super().__delattr__(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add `module` as a child called `name`, for when the name is not known in advance.

        The name must have no dots. None reserves it for a module that is assigned later.
        """
        self._register_member(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add `param` as a parameter called `name`.

        The name must have no dots. None reserves it for an optional parameter, such as a bias.
        """
        self._register_member(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that is not trained, but is saved and converted with the module.

        Args:
            name: The attribute's name, without dots.
            tensor: The buffer, or None to reserve the name.
            persistent: Whether `state_dict` includes it.

        Examples:
            >>> model = nn.Module()
            >>> model.register_buffer("calls", impl.zeros(()))
            >>> list(model.state_dict()), list(model.parameters())
            (['calls'], [])
        """
        self._register_member(name, tensor, Tensor)
        self._buffer_is_saved = {**self._buffer_is_saved, name: persistent}

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yield the name and the module of each direct child. A repeated child comes once."""
        return _distinct(self._members_of_kind(Module))

    def children(self) -> Iterator[Module]:
        """Yield each direct child module once, in the order of assignment."""
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Yield the dotted path and the module, for this module and each one below it.

        Parents come before their children, and a repeated module comes once. This module's path is
        `prefix`, and the other paths start with it.

        Examples:
            >>> [path for path, _ in nn.Sequential(nn.Sequential(nn.ReLU())).named_modules()]
            ['', '0', '0.0']
        """
        walk = self._walk_modules(prefix)
        return _distinct((path.removesuffix("."), module) for path, module in walk)

    def modules(self) -> Iterator[Module]:
        """Yield this module and then each module below it, once each."""
        return (module for _, module in self.named_modules())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield the dotted name and the tensor of each parameter.

        A tied parameter comes once, under its first name. torch's `remove_duplicate` is not
        supported.

        Args:
            prefix: A text that is put, with a dot, before each name.
            recurse: Whether to include the parameters of the modules below this one.

        Examples:
            >>> [(name, tensor.shape) for name, tensor in nn.Linear(3, 2).named_parameters()]
            [('weight', (2, 3)), ('bias', (2,))]
        """
        walk = self._walk_members(lambda owner: owner._members_of_kind(Parameter), prefix, recurse)
        return _distinct(walk)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield each parameter once, as an optimiser takes them.

        With `recurse=False`, the parameters of the modules below this one are left out.

        Examples:
            >>> sum(parameter.numel() for parameter in nn.Linear(3, 2).parameters())
            8
        """
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield the dotted name and the tensor of each buffer, as `named_parameters` does."""
        return _distinct(self._walk_members(Module._direct_buffers, prefix, recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield each buffer once. With `recurse=False`, yield only those of this module."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """Return the module at the dotted path `target`, such as `"encoder.layers.0"`.

        The empty path gives this module. A path that leads to no module raises `AttributeError`.
        """
        module = self
        for name in filter(None, target.split(".")):
            module = getattr(module, name)
            if not isinstance(module, Module):
                raise AttributeError(f"{target!r} is not a module")
        return module

    # State

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return the parameters and persistent buffers by their dotted names.

        The tensors share the module's memory, so they change as it trains. Clone them to keep a
        snapshot. A tied tensor appears under each of its names.

        Args:
            destination: A dict to add the entries to, instead of a new one.
            prefix: A text that is put before each name.
            keep_vars: Whether to give the tensors themselves instead of detached ones.

        Examples:
            >>> list(nn.Sequential(nn.ReLU(), nn.Linear(3, 2)).state_dict())
            ['1.weight', '1.bias']
        """
        state = {} if destination is None else destination
        for name, tensor in self._direct_state():
            state[prefix + name] = tensor if keep_vars else tensor.detach()
        for name, child in self._members_of_kind(Module):
            child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy the values of `state_dict` into the module's parameters and buffers.

        If anything does not fit, nothing is changed. torch's `assign` is not supported.

        Args:
            state_dict: Tensors by their dotted names, ours or torch's. Their values are converted
                to the module's types and devices.
            strict: Whether the names must be exactly the module's. If not, those that match are
                loaded.

        Returns:
            The names that were missing, and those that were unexpected.

        Raises:
            RuntimeError: If a value is no tensor or has another shape, or if `strict` is set and
                the names differ.

        Examples:
            >>> nn.Linear(3, 2).load_state_dict({"bias": impl.zeros(2)}, strict=False)
            IncompatibleKeys(missing_keys=['weight'], unexpected_keys=[])
        """
        targets = dict(self._walk_members(lambda module: module._direct_state(), "", recurse=True))
        keys = IncompatibleKeys(
            [name for name in targets if name not in state_dict],
            [name for name in state_dict if name not in targets],
        )
        given = {name: from_torch(value) for name, value in state_dict.items() if name in targets}
        faults = [f"{name} is missing" for name in keys.missing_keys if strict]
        faults += [f"{name} is unexpected" for name in keys.unexpected_keys if strict]
        for name, value in given.items():
            if not isinstance(value, Tensor):
                faults.append(f"{name} is {type(value).__qualname__}, not a tensor")
            elif value.shape != targets[name].shape:
                faults.append(f"{name} has shape {value.shape}, expected {targets[name].shape}")
        if faults:
            raise RuntimeError(f"cannot load into {type(self).__name__}: {'; '.join(faults)}")
        with no_grad():
            for name, value in given.items():
                targets[name].copy_(value)
        return keys

    # Changes that reach every layer

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module below this one and on this one, and return this module.

        Children come before their parents. The usual use is to initialise weights.
        """
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode, and return this module.

        With `mode=False` it is evaluation mode instead. The mode matters to layers such as dropout
        and batch norm.
        """
        if not isinstance(mode, bool):
            raise ValueError(f"train takes True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Put this module and all below it in evaluation mode, and return this module.

        Dropout then does nothing, and batch norm uses its running statistics. Gradients are still
        recorded, unless the call is inside `impl.no_grad()`.
        """
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Unfreeze all parameters, or freeze them with False, and return this module."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset each parameter's gradient to None, or to zeros if `set_to_none` is False."""
        for parameter in self.parameters():
            parameter._zero_grad(set_to_none)

    def to(self, *args: Any, **options: Any) -> Self:
        """Move or convert the parameters, gradients and buffers in place, and return this module.

        The arguments are those of `Tensor.to`, and a type must be a floating-point one. Integer and
        bool buffers move to the device, but keep their type. Parameters stay the same objects, so
        an optimiser that has them keeps working.

        Examples:
            >>> nn.Linear(3, 2).to(impl.float64).weight.dtype is impl.float64
            True
        """
        if not zeros(0).to(*args, **options).is_floating_point():
            raise TypeError("a module can only be converted to a floating-point type")

        def converted(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                return tensor.to(*args, **options)
            return tensor.to(tensor.new_empty(0).to(*args, **options).device)

        for parameter in self.parameters():
            grad, parameter.data = parameter.grad, converted(parameter.data)
            if grad is not None:
                parameter.grad = converted(grad)
        for module in self.modules():
            for name, buffer in module._direct_buffers():
                setattr(module, name, converted(buffer))
        return self

    def cpu(self) -> Self:
        """Move the parameters and buffers to the CPU, and return this module."""
        return self.to("cpu")

    def cuda(self, device: Device = None) -> Self:
        """Move the parameters and buffers to a GPU, by default the current one. Return `self`."""
        return self.to(gpus.index_of(device))

    def float(self) -> Self:
        """Convert the floating-point parameters and buffers to float32, and return this module."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """Convert the floating-point parameters and buffers to float64, and return this module."""
        return self.to(dtypes.float64)

    def half(self) -> Self:
        """Convert the floating-point parameters and buffers to float16, and return this module.

        float16 is only for storage. Unlike in torch, most layers and the optimisers refuse it.
        """
        return self.to(dtypes.float16)

    # Hooks

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Have `hook(module, args)` called before each forward pass.

        `args` is the tuple of positional arguments. A result other than None replaces them. torch's
        `with_kwargs` and `prepend` are not supported.

        Returns:
            A handle whose `remove()` takes the hook off again.
        """
        return RemovableHandle(self._ensure_call_hooks().before, hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Have `hook(module, args, output)` called after each forward pass.

        A result other than None replaces the output. torch's `with_kwargs` and `prepend` are not
        supported.

        Returns:
            A handle whose `remove()` takes the hook off again.

        Examples:
            >>> layer = nn.Linear(3, 2)
            >>> handle = layer.register_forward_hook(lambda _, args, output: print(output.shape))
            >>> output = layer(impl.ones(5, 3))
            (5, 2)
            >>> handle.remove()
        """
        return RemovableHandle(self._ensure_call_hooks().after, hook)

    def register_full_backward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Have `hook(module, grad_input, grad_output)` called when backward passes this module.

        Both are tuples, with a gradient or None for each positional argument and each output. A
        result other than None replaces `grad_input`. The module must return a tensor or a tuple.
        torch's `prepend` is not supported.

        Returns:
            A handle whose `remove()` takes the hook off again.
        """
        return RemovableHandle(self._ensure_call_hooks().backward, hook)

    def extra_repr(self) -> str:
        """Return the settings that the module's `repr` shows. Override it to show your own."""
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._repr_fields)

    def __repr__(self) -> str:
        lines = "".join(f"\n({name}): {child!r}" for name, child in self._members_of_kind(Module))
        inner = textwrap.indent(f"{lines}\n", "  ") if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{inner})"

    def _register_member(self, name: str, value: Any, kind: type) -> None:
        """Check a member's name and type, and set it. `kind` is Parameter, Module or Tensor."""
        if not isinstance(name, str) or not name or "." in name:
            raise KeyError(f"a member's name is a text with no dot, not {name!r}")
        if not isinstance(value, kind | None):
            raise TypeError(f"{name!r} must be a {kind.__name__}, not {type(value).__name__}")
        if not isinstance(getattr(self, name, None), kind | None):
            raise KeyError(f"{type(self).__name__} already has an attribute {name!r}")
        setattr(self, name, value)
        if value is None or kind is Tensor:
            self._member_kinds = {**self._member_kinds, name: kind}

    def _ensure_call_hooks(self) -> CallHooks:
        """Return this module's hooks, creating the empty collection on first use."""
        if self._call_hooks is None:
            self._call_hooks = CallHooks()
        return self._call_hooks

    def _members_of_kind(self, kind: type[T]) -> list[tuple[str, T]]:
        """Return the name and value of each attribute of type `kind`, in order of assignment."""
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _direct_buffers(self) -> list[tuple[str, Tensor]]:
        """Return the buffers of this module alone, by name, without those that are None."""
        named = ((name, vars(self).get(name)) for name in self._buffer_is_saved)
        return [(name, x) for name, x in named if x is not None and not isinstance(x, Parameter)]

    def _direct_state(self) -> list[tuple[str, Tensor]]:
        """Return the `state_dict` entries of this module alone: parameters, then buffers."""
        saved = ((name, x) for name, x in self._direct_buffers() if self._buffer_is_saved[name])
        return [*self._members_of_kind(Parameter), *saved]

    def _walk_modules(self, prefix: str = "", *ancestors: Module) -> Iterator[tuple[str, Module]]:
        """Yield a path and a module for this module and all below it, repeats included.

        A path that is not empty ends in a dot. `ancestors` are skipped as children, so that a
        reference to a parent does not make the walk endless.
        """
        path = f"{prefix}." if prefix else ""
        yield path, self
        for name, child in self._members_of_kind(Module):
            if not any(child is ancestor for ancestor in (self, *ancestors)):
                yield from child._walk_modules(path + name, self, *ancestors)

    def _walk_members(
        self, members: Callable[[Module], list[tuple[str, T]]], prefix: str, recurse: bool
    ) -> Iterator[tuple[str, T]]:
        """Yield what `members` lists for each module, under dotted names, repeats included."""
        modules = self._walk_modules(prefix) if recurse else [next(self._walk_modules(prefix))]
        return ((path + name, x) for path, module in modules for name, x in members(module))


def _distinct(named: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    """Yield the (name, value) pairs, skipping those whose value is an object seen before."""
    seen: dict[int, T] = {}  # Keeping each value alive stops its id from being reused.
    for name, value in named:
        if id(value) not in seen:
            seen[id(value)] = value
            yield name, value
