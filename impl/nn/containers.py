"""Modules that hold others, by number or by name."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from impl.autograd.tensor import Tensor
from impl.nn.module import Module, Parameter


class _Numbered(Module):
    """A sequence of members, named "0", "1" and so on."""

    _member_kind: ClassVar[type[Any]] = Module

    def append(self, item: Any) -> Self:
        number = len(self)
        while str(number) in vars(self):  # a slice keeps its members' numbers
            number += 1
        self._put_member(str(number), item)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        for item in list(items):
            self.append(item)
        return self

    __iadd__ = extend

    def insert(self, index: int, item: Any) -> Self:
        items = list(self)
        self.append(item)  # which checks it
        items.insert(index, self[-1])
        return self._renumber_members(items)

    def pop(self, key: int | slice) -> Any:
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
        if not isinstance(item, self._member_kind):
            raise TypeError(
                f"{type(self).__name__} takes {self._member_kind.__name__.lower()}s, "
                f"but {name} is {type(item).__name__}"
            )
        self._register_member(name, item, self._member_kind)

    def _renumber_members(self, items: list[Any]) -> Self:
        for name, _ in self._members_of_kind(self._member_kind):
            delattr(self, name)
        return self.extend(items)


class Sequential(_Numbered):
    """Runs its layers in order. They are numbered, or named by the keys of one mapping."""

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        named: Mapping[str, Any] = {str(index): layer for index, layer in enumerate(layers)}
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = layers[0]
        for name, layer in named.items():
            self._put_member(name, layer)

    def forward(self, input: Any) -> Any:
        for layer in vars(self).values():
            if isinstance(layer, Module):
                input = layer(input)
        return input

    def __getitem__(self, index: int | slice) -> Any:
        members = self._members_of_kind(Module)
        return Sequential(dict(members[index])) if isinstance(index, slice) else members[index][1]


class ModuleList(_Numbered):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ParameterList(_Numbered):
    _member_kind = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)

    def _put_member(self, name: str, item: Any) -> None:
        super()._put_member(name, Parameter(item) if type(item) is Tensor else item)


class ModuleDict(Module):
    def __init__(self, modules: Any = None) -> None:
        self.update(() if modules is None else modules)

    def update(self, modules: Any) -> None:
        """From a mapping, or from pairs."""
        for name, module in dict(modules).items():
            self[name] = module

    def pop(self, key: str) -> Any:
        module = self[key]
        del self[key]
        return module

    def keys(self) -> Iterable[str]:
        return dict(self.items()).keys()

    def values(self) -> Iterable[Any]:
        return dict(self.items()).values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._members_of_kind(Module)

    def __len__(self) -> int:
        return len(self._members_of_kind(Module))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Any:
        return dict(self.items())[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        delattr(self, key)
