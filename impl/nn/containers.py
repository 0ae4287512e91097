"""Modules that contain other modules or parameters, by position or by name."""

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from impl.autograd.tensor import Tensor
from impl.nn.module import Module, Parameter


class _Numbered(Module):
    """The list behaviour that `Sequential`, `ModuleList` and `ParameterList` have in common.

    The items are ordinary attributes named "0", "1" and so on, so `Module` finds them like any
    others.
    """

    _member_kind: ClassVar[type[Any]] = Module

    def append(self, item: Any) -> Self:
        """Add `item` at the end, and return this container."""
        number = len(self)
        while str(number) in vars(self):  # A slice of a Sequential keeps its old numbers.
            number += 1
        self._put_member(str(number), item)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        """Add each of `items` at the end, and return this container."""
        for item in list(items):
            self.append(item)
        return self

    __iadd__ = extend

    def insert(self, index: int, item: Any) -> Self:
        """Insert `item` before position `index`, and return this container.

        All items are then numbered from 0 again, which changes their `state_dict` keys.
        """
        items = list(self)
        self.append(item)  # This checks the item, and wraps a plain tensor if need be.
        items.insert(index, self[-1])
        return self._renumber_members(items)

    def pop(self, key: int | slice) -> Any:
        """Remove and return the item or slice at `key`. The rest are numbered from 0 again."""
        item = self[key]
        del self[key]
        return item

    def __add__(self, other: Iterable[Any]) -> Self:
        return type(self)().extend([*self, *other])

    def __len__(self) -> int:
        return len(self._members_of_kind(self._member_kind))

    def __iter__(self) -> Iterator[Any]:
        return (item for _, item in self._members_of_kind(self._member_kind))

    def __getitem__(self, index: int | slice) -> Any:
        items = list(self)
        return type(self)().extend(items[index]) if isinstance(index, slice) else items[index]

    def __setitem__(self, index: int, item: Any) -> None:
        self._put_member(self._members_of_kind(self._member_kind)[operator.index(index)][0], item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber_members(items)

    def _put_member(self, name: str, item: Any) -> None:
        """Store `item` under `name`, after checking that it is of the kind held here."""
        if not isinstance(item, self._member_kind):
            raise TypeError(
                f"{type(self).__name__} takes {self._member_kind.__name__.lower()}s, "
                f"but {name} is {type(item).__name__}"
            )
        self._register_member(name, item, self._member_kind)

    def _renumber_members(self, items: list[Any]) -> Self:
        """Replace all items with `items`, numbered from 0, and return this container."""
        for name, _ in self._members_of_kind(self._member_kind):
            delattr(self, name)
        return self.extend(items)


class Sequential(_Numbered):
    """A chain of layers, each of which takes the output of the one before it.

        output = layers[-1](... layers[1](layers[0](input)))

    It can be indexed, sliced and changed like a list. A slice is a `Sequential` of the same layer
    objects under the same names.

    Args:
        *layers: The layers, which are named "0", "1" and so on. Or one mapping from names to
            layers.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
        >>> model(impl.ones(5, 3)).shape
        (5, 2)
        >>> list(model[1:].state_dict())
        ['2.weight', '2.bias']
    """

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        named: Mapping[str, Any] = {str(index): layer for index, layer in enumerate(layers)}
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = layers[0]
        for name, layer in named.items():
            self._put_member(name, layer)

    def forward(self, input: Any) -> Any:
        """Pass `input` through the layers in order."""
        for layer in vars(self).values():
            if isinstance(layer, Module):
                input = layer(input)
        return input

    def __getitem__(self, index: int | slice) -> Any:
        members = self._members_of_kind(Module)
        return Sequential(dict(members[index])) if isinstance(index, slice) else members[index][1]


class ModuleList(_Numbered):
    """A list of modules that their parent trains, saves and converts.

    Modules in a plain Python list are invisible to `parameters` and `state_dict`. This list has no
    `forward`, so call its items yourself.

    Args:
        modules: The first items, if any.

    Examples:
        >>> layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(2))
        >>> list(layers.state_dict())
        ['0.weight', '1.weight']
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ParameterList(_Numbered):
    """A list of parameters that their parent trains, saves and converts.

    Args:
        values: The first items, if any. A plain tensor is wrapped in a `Parameter`.

    Examples:
        >>> scales = nn.ParameterList([impl.ones(2), impl.ones(3)])
        >>> scales, len(list(scales.parameters()))
        (ParameterList(0: (2,), 1: (3,)), 2)
    """

    _member_kind = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)

    def extra_repr(self) -> str:
        """List the parameters' names and shapes."""
        return _parameter_shapes(self)

    def _put_member(self, name: str, item: Any) -> None:
        """Store `item` under `name`, wrapping a plain tensor in a `Parameter`."""
        super()._put_member(name, Parameter(item) if type(item) is Tensor else item)


class _Named(Module):
    """The dict behaviour that `ModuleDict` and `ParameterDict` have in common.

    The items are ordinary attributes, so `Module` finds them like any others.
    """

    _member_kind: ClassVar[type[Any]] = Module

    def pop(self, key: str) -> Any:
        """Remove the item named `key`, and return it."""
        item = self[key]
        del self[key]
        return item

    def keys(self) -> Iterable[str]:
        """Return the items' names, in the order of insertion."""
        return dict(self.items()).keys()

    def values(self) -> Iterable[Any]:
        """Return the items, in the order of insertion."""
        return dict(self.items()).values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """Return the pairs of a name and an item, in the order of insertion."""
        return self._members_of_kind(self._member_kind)

    def __len__(self) -> int:
        return len(self._members_of_kind(self._member_kind))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Any:
        return dict(self.items())[key]

    def __delitem__(self, key: str) -> None:
        delattr(self, key)


class ModuleDict(_Named):
    """A dict of modules that their parent trains, saves and converts.

    It keeps the order of insertion and has no `forward`. A key becomes an attribute, so it must be
    a string without dots, and must not be the name of a method.

    Args:
        modules: The first items, as a mapping or as pairs of a name and a module.

    Examples:
        >>> heads = nn.ModuleDict({"digit": nn.Linear(4, 10), "parity": nn.Linear(4, 2)})
        >>> heads["parity"](impl.ones(1, 4)).shape
        (1, 2)
    """

    def __init__(self, modules: Any = None) -> None:
        self.update(() if modules is None else modules)

    def update(self, modules: Any) -> None:
        """Add or replace modules, given as a mapping or as pairs of a name and a module."""
        for name, module in dict(modules).items():
            self[name] = module

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)


class ParameterDict(_Named):
    """A dict of parameters that their parent trains, saves and converts.

    Its keys are limited as those of a `ModuleDict` are. A plain tensor is wrapped in a `Parameter`.
    Unlike in torch, any other value is refused.

    Args:
        parameters: The first items, as `update` takes them.

    Examples:
        >>> scales = nn.ParameterDict({"right": impl.ones(2), "left": impl.ones(3)})
        >>> scales, scales["left"].shape
        (ParameterDict(left: (3,), right: (2,)), (3,))
    """

    _member_kind = Parameter

    def __init__(self, parameters: Any = None) -> None:
        self.update(() if parameters is None else parameters)

    def update(self, parameters: Any) -> None:
        """Add or replace parameters, given as a mapping or as pairs of a name and a tensor.

        As in torch, a plain dict is taken in the order of its sorted keys. An `OrderedDict`, a
        `ParameterDict` and pairs keep their own order.
        """
        named = dict(parameters)
        is_unordered = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        for name in sorted(named) if is_unordered else named:
            self[name] = named[name]

    def get(self, key: str, default: Any = None) -> Any:
        """Return the parameter named `key`, or `default` if there is none."""
        return dict(self.items()).get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """Return the parameter named `key`. If there is none, first add `default` as that."""
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        """Remove the last parameter, and return its name and itself."""
        name, _ = dict(self.items()).popitem()
        return name, self.pop(name)

    def clear(self) -> None:
        """Remove all parameters."""
        for name in self:
            del self[name]

    def copy(self) -> "ParameterDict":
        """Return a new `ParameterDict` that holds the same parameters, and not copies of them."""
        return ParameterDict(self)

    def fromkeys(self, keys: Iterable[str], default: Any = None) -> "ParameterDict":
        """Return a new `ParameterDict` that has the tensor `default` under each of `keys`."""
        return ParameterDict((key, default) for key in keys)

    def extra_repr(self) -> str:
        """List the parameters' names and shapes."""
        return _parameter_shapes(self)

    def __setitem__(self, key: str, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"ParameterDict takes tensors, but {key} is {type(value).__name__}")
        self.register_parameter(key, value if isinstance(value, Parameter) else Parameter(value))

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __or__(self, other: Any) -> "ParameterDict":
        return self.copy().__ior__(other)

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self


def _parameter_shapes(container: Module) -> str:
    """Describe a container's own parameters, as in "left: (3,), right: (2,)"."""
    return ", ".join(f"{name}: {x.shape}" for name, x in container._members_of_kind(Parameter))
