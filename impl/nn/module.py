"""Module and Parameter. A module's members are its plain attributes, in the order of assignment."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from impl.autograd.mode import no_grad
from impl.autograd.tensor import Tensor

T = TypeVar("T")


class Parameter(Tensor):
    """A tensor that its module lists for training. It shares `data`'s memory."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter takes a tensor, not {type(data).__name__}")
        self._array, self._version = data._array, data._version
        self.requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Subclass it, assign layers and parameters in `__init__`, and define `forward`."""

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        for kind in (Parameter, Module):  # replacing one by a plain value would drop it unseen
            if isinstance(vars(self).get(name), kind) and not isinstance(value, kind | None):
                raise TypeError(
                    f"{name!r} is a {kind.__name__}, so it cannot become {type(value).__name__}. "
                    f"Assign an nn.{kind.__name__} or None."
                )
        if vars(self).get(name) is None:  # a placeholder does not reserve a place in the order
            vars(self).pop(name, None)
        super().__setattr__(name, value)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct(self._members(Module))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        return _distinct((prefix.removesuffix("."), module) for prefix, module in self._walk())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, a shared one under its first name."""
        return _distinct(self._all_parameters())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def state_dict(self) -> dict[str, Tensor]:
        """Every parameter under each of its names. The tensors share the parameters' memory."""
        return {name: parameter.detach() for name, parameter in self._all_parameters()}

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy values into the parameters. If anything does not fit, nothing is changed."""
        own = dict(self._all_parameters())
        keys = IncompatibleKeys(
            [name for name in own if name not in state_dict],
            [name for name in state_dict if name not in own],
        )
        given = {name: value for name, value in state_dict.items() if name in own}
        faults = [f"{name} is missing" for name in keys.missing_keys if strict]
        faults += [f"{name} is unexpected" for name in keys.unexpected_keys if strict]
        for name, value in given.items():
            if not isinstance(value, Tensor):
                faults.append(f"{name} is {type(value).__qualname__}, not an impl.Tensor")
            elif value.shape != own[name].shape:
                faults.append(f"{name} has shape {value.shape}, expected {own[name].shape}")
        if faults:
            raise RuntimeError(f"cannot load into {type(self).__name__}: {'; '.join(faults)}")
        with no_grad():
            for name, value in given.items():
                own[name].copy_(value)
        return keys

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train takes True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter._zero_grad(set_to_none)

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = "".join(f"\n({name}): {child!r}" for name, child in self._members(Module))
        inner = textwrap.indent(f"{lines}\n", "  ") if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{inner})"

    def _members(self, kind: type[T]) -> list[tuple[str, T]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _walk(self, prefix: str = "", *ancestors: Module) -> Iterator[tuple[str, Module]]:
        yield prefix, self
        for name, child in self._members(Module):
            if not any(child is each for each in (self, *ancestors)):
                yield from child._walk(f"{prefix}{name}.", self, *ancestors)

    def _all_parameters(self) -> Iterator[tuple[str, Parameter]]:
        for prefix, module in self._walk():
            for name, parameter in module._members(Parameter):
                yield prefix + name, parameter


def _distinct(named: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    seen = set()
    for name, value in named:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
