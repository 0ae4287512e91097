"""Finds the namespaces in which a user's program keeps Python state that training depends on.

A `state_dict` has only tensors. The rest lies in the attributes of the model, the optimiser and the
loss, in their classes, and in the globals and closures that their code mentions. Each such
namespace gets a label, such as `model.head` or `my_net.Net`, that is the same in every run of the
program.
"""

import argparse
import contextlib
import enum
import functools
import sys
import types
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from impl import Tensor, nn, optim
from impl.compiler.guards.bytecode import Origin, origin_of_module, referenced_names
from impl.data.datasets import Dataset
from impl.nn.hooks import CallHooks
from impl.optim.lr_scheduler import LRScheduler
from impl.torch_objects import gradient_hooks, is_torch, unwrapped
from impl.usercode import is_library

MEMBER_ORDER = "order of members"  # A module's namespace has that under this name.
MAX_ITEMS = 1000  # A container with more items is taken to hold data, and is not searched.
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
# Instances of these classes are searched, although the classes are not the user's.
_TRACKED = (nn.Module, nn.Parameter, optim.Optimizer, LRScheduler, CallHooks, Dataset, *_RECORDS)
_TRACKED_IN_TORCH = ("Module", "Parameter", "Optimizer", "LRScheduler", "Dataset")
_TORCH_MEMBERS = ("_parameters", "_buffers", "_modules")  # the dicts of a module's members
# For each kind of wrapper, the attributes that lead to what it wraps.
_WRAPPED: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Kind(enum.Enum):
    """The kinds of owner that a namespace can have."""

    OBJECT = enum.auto()
    CLASS = enum.auto()
    GLOBALS = enum.auto()  # its owner is a module's dict
    CLOSURE = enum.auto()  # its owner is a dict of cells


@dataclass
class Namespace:
    """The tracked variables of one object, class, module or closure.

    `values` has what each name was bound to when the namespace was found.
    """

    kind: Kind
    owner: Any
    values: dict[str, Any] = field(default_factory=dict)

    def assign(self, name: str, value: Any) -> None:
        """Bind `name` to `value` in the owner, even if that is a frozen dataclass."""
        if self.kind is Kind.GLOBALS:
            self.owner[name] = value
        elif self.kind is Kind.CLOSURE:
            self.owner[name].cell_contents = value
        elif name == MEMBER_ORDER:
            for members in _member_tables(self.owner):
                for each in filter(members.__contains__, value):
                    members[each] = members.pop(each)
        elif self.kind is Kind.CLASS or is_torch(self.owner, "Module"):
            setattr(self.owner, name, value)
        else:
            object.__setattr__(self.owner, name, value)

    def remove(self, name: str) -> None:
        """Delete an attribute of an object or a class, if it has one."""
        if self.kind in (Kind.OBJECT, Kind.CLASS):
            with contextlib.suppress(AttributeError):
                delattr(self.owner, name)


class Namespaces(dict[str, Namespace]):
    """All the namespaces that can be reached from `roots`, by label.

    The search is breadth-first, and labels an object by the first path that reaches it. It enters
    the user's objects and code, and the layers, optimisers and the like of rankwise and torch, but
    not the objects of other libraries.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._queue = deque(roots.items())
        self._seen: dict[int, Any] = {}
        self._covered: set[int] = set()
        self._modules: list[types.ModuleType] = []
        self._attributes: set[str] = set()  # the attribute names that visited functions mention
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for module in self._modules:  # Code may read a global as `module.name`.
                self._add_globals(vars(module), self._attributes)

    def covers(self, value: Any) -> bool:
        """Return whether the search entered `value`, so that its state is tracked separately."""
        return id(value) in self._covered

    def _visit(self, label: str, value: Any) -> None:
        """Add the namespace of `value` if it has one, and queue the values that it refers to."""
        value = unwrapped(value)
        if isinstance(value, str | int | float | None) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, dict | list | tuple) and len(value) <= MAX_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            self._queue += ((f"{label}[{k!r}]", x) for k, x in items if isinstance(k, str | int))
            return
        if type(value) in _WRAPPED:
            self._queue += ((f"{label}.{x}", getattr(value, x)) for x in _WRAPPED[type(value)])
        elif isinstance(value, types.FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, types.ModuleType):
            self._modules += [value] * _is_user_module(value.__name__)
        elif isinstance(value, type):
            self._visit_class(value)
        elif _is_tracked(value):
            self._visit_object(label, value)
        else:
            return
        self._covered.add(id(value))

    def _add(self, label: str, namespace: Namespace) -> None:
        """Store a namespace under `label`, and queue its values for a visit."""
        self[label] = namespace
        self._queue += ((f"{label}.{name}", item) for name, item in namespace.values.items())

    def _visit_object(self, label: str, value: Any) -> None:
        """Add an instance's attributes and slots, and queue its class.

        Of a parameter, only `requires_grad` and the gradient hooks are tracked.
        """
        values = dict(getattr(value, "__dict__", {}))
        if isinstance(value, Tensor):
            hooks = value._leaf and value._leaf.hooks and value._leaf.hooks[0]
            values = {"requires_grad": value.requires_grad}
            if hooks:
                values["gradient hooks"] = (*hooks.filters.values(), *hooks.accumulated.values())
        elif is_torch(value, "Parameter"):
            values = {"requires_grad": value.requires_grad}
            if torch_hooks := gradient_hooks(value):
                values["gradient hooks"] = torch_hooks
        elif is_torch(value, "Module"):  # Its members count as attributes, as they do in ours.
            for members in _TORCH_MEMBERS:
                values |= values.pop(members, {})
        elif isinstance(value, LRScheduler):  # Its `state_dict` has the other attributes.
            values = {name: values[name] for name in value._unsaved if name in values}
        for base in type(value).__mro__:
            for name in vars(base).get("__slots__", ()) if _is_user_module(base.__module__) else ():
                if hasattr(value, name) and not name.startswith("__"):
                    values[name] = getattr(value, name)
        if order := [k for x in _member_tables(value) for k in x if _is_member(x[k])]:
            values[MEMBER_ORDER] = tuple(order)
        self._add(label, Namespace(Kind.OBJECT, value, values))
        self._queue.append((label, type(value)))

    def _visit_class(self, kind: type) -> None:
        """Add the attributes of a user's class, and queue its bases and its methods."""
        if not _is_user_module(kind.__module__) or issubclass(kind, enum.Enum):
            return
        label, members = f"{kind.__module__}.{kind.__qualname__}", vars(kind)
        named = {k: x for k, x in members.items() if not k.startswith(("__", "_abc_"))}
        self._add(label, Namespace(Kind.CLASS, kind, named))
        self._queue += ((label, base) for base in kind.__bases__)
        self._queue += (
            (f"{label}.{name}", member)
            for name, member in members.items()
            if isinstance(member, types.FunctionType) and name != "__init__"
        )

    def _visit_function(self, label: str, function: types.FunctionType) -> None:
        """Add the closure and the mentioned globals of a user's function, and queue its imports."""
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        closure = Namespace(Kind.CLOSURE, cells)
        for name, cell in cells.items():
            with contextlib.suppress(ValueError):  # The cell has no value yet.
                closure.values[name] = cell.cell_contents
        if not _is_user_module(function.__globals__.get("__name__", "")):
            # A library's function, such as a decorator's wrapper, may close over a user's.
            self._queue += ((label, item) for item in closure.values.values() if callable(item))
            return
        self._add(label, closure)
        found = referenced_names(function.__code__)
        self._attributes |= found.attributes
        self._add_globals(function.__globals__, {name for name, *_ in found.globals})
        self._queue += ((name, sys.modules.get(name)) for name in sorted(found.imports))

    def _add_globals(self, variables: dict[str, Any], names: set[str]) -> None:
        """Add those of `names` that a module's `variables` define, and queue their values."""
        label = variables.get("__name__", "")
        known = self.setdefault(label, Namespace(Kind.GLOBALS, variables)).values
        for name in sorted(names & variables.keys() - known.keys()):
            if not name.startswith("__"):
                known[name] = variables[name]
                self._queue.append((f"{label}.{name}", variables[name]))


def _member_tables(value: Any) -> list[dict[str, Any]]:
    """Return the dicts that hold a module's children and parameters, or none for another value."""
    if is_torch(value, "Module"):
        return [vars(value).get(name, {}) for name in _TORCH_MEMBERS]
    return [vars(value)] if isinstance(value, nn.Module) else []


def _is_member(value: Any) -> bool:
    """Return whether `value` is a module or a parameter, ours or torch's."""
    return isinstance(value, nn.Module | nn.Parameter) or is_torch(value, "Module", "Parameter")


def _is_tracked(value: Any) -> bool:
    """Return whether the search enters an instance. It leaves out a user's enums and tensors."""
    if isinstance(value, _TRACKED) or is_torch(value, *_TRACKED_IN_TORCH):
        return True
    is_left_out = isinstance(value, enum.Enum | Tensor) or is_torch(value, "Tensor")
    return _is_user_module(type(value).__module__) and not is_left_out


@functools.cache
def _is_user_module(module: str) -> bool:
    """Return whether a module is the user's code, and neither rankwise nor an installed library."""
    file = getattr(sys.modules.get(module), "__file__", None)
    is_installed = module != "__main__" and file is not None and is_library(Path(file))
    return origin_of_module(module) is Origin.USER and not is_installed
