"""All that a step's Python can see, found by following its names from the function outwards.

A replay runs none of that Python, so it is right only while nothing here has changed, and if the
step itself changes nothing here. What cannot be watched, such as a clock, rules replays out.
"""

import builtins
import contextlib
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from impl.autograd.function import Function
from impl.autograd.tensor import Tensor
from impl.backend.dispatch import modes
from impl.compiler.mentions import Origin, mentions, origin
from impl.compiler.nesting import is_plain
from impl.compiler.surroundings import ENTRY, ITEM, LENGTH, fact
from impl.nn.hooks import CallHooks
from impl.nn.module import Module
from impl.optim.optimizer import Optimizer

_MOST_ITEMS = 1000  # in a container. Checking more would cost what a replay saves.
_CALLED_UNSEEN = ("forward", "__wrapped__")  # by the framework
_NOT_IN_A_STEP = ("__init__", "__repr__", "__str__", "__getstate__", "__setstate__")
_NATIVE_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, np.ufunc)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    types.MemberDescriptorType: (),
    types.GetSetDescriptorType: (),
}


class UnwatchableError(Exception):
    """The message says what the step does."""


class Reach:
    def __init__(self, step: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._names: set[str] = set(_CALLED_UNSEEN)  # the attributes that the user's code mentions
        known = 0
        while known < len(self._names):  # a name found late may be one of an object met early
            known = len(self._names)
            self._walk([("the step", step), *((type(x).__name__, x) for x in arguments)])

    def includes(self, value: Any) -> bool:
        return id(value) in self._seen

    def _walk(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.facts = [fact(name, "{0}.value", mode) for name, mode in modes.items()]
        self.tensors: list[Tensor] = []
        self._seen: dict[int, Any] = {}
        self._queue = deque(roots)
        while self._queue:
            label, value = self._queue.popleft()
            if not is_plain(value) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(label, value)

    def _watch(self, label: str, reading: str, owner: Any, key: Any = None) -> Any:
        self.facts.append(fact(label, reading, owner, key))
        return self.facts[-1].value

    def _follow(self, label: str, reading: str, owner: Any, key: Any) -> None:
        self._queue.append((label, self._watch(label, reading, owner, key)))

    def _visit(self, label: str, value: Any) -> None:
        if type(value) in _WRAPPERS:
            self._queue += ((label, getattr(value, name)) for name in _WRAPPERS[type(value)])
        elif isinstance(value, types.ModuleType):
            self._visit_python_module(label, value)
        elif isinstance(value, type):
            self._visit_class(label, value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, _NATIVE_FUNCTIONS):
            self._require_pure(label, value)
            if not isinstance(owner := getattr(value, "__self__", None), types.ModuleType):
                self._queue.append((label, owner))
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            self._visit_container(label, value)
        else:
            self._visit_object(label, value)

    def _require_pure(self, label: str, value: Any) -> None:
        if origin(value) is Origin.IMPURE:
            raise UnwatchableError(f"uses {label}, which a replay would leave out")

    def _visit_python_module(self, label: str, module: types.ModuleType) -> None:
        self._require_pure(label, module)
        if origin(module) is Origin.USER:
            self._visit_attributes(label, module)

    def _visit_class(self, label: str, kind: type) -> None:
        self._require_pure(label, kind)
        if not issubclass(kind, Function):  # whose methods every replay calls
            self._visit_members(label, kind, also=("__init__", "__post_init__"))

    def _visit_function(self, label: str, function: types.FunctionType) -> None:
        self._require_pure(label, function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if origin(function) is not Origin.USER:  # it may be a decorator's wrapper
            self._queue += ((label, cell.cell_contents) for cell in cells.values())
            return
        self._queue += [(label, function.__defaults__), (label, function.__kwdefaults__)]
        found = mentions(function.__code__)
        self._names |= found.attributes
        for name in found.imports:
            self._require_pure(name, sys.modules.get(name) or types.ModuleType(name))
        for name, *attributes in found.globals:
            value = self._watch(name, ENTRY, function.__globals__, name)
            self._follow_path(
                name, getattr(builtins, name, None) if value is None else value, attributes
            )
        for name, *attributes in found.free:
            with contextlib.suppress(ValueError):  # it has no value yet
                value = cells[name].cell_contents
                self._watch(name, "{0}.cell_contents", cells[name])
                self._follow_path(name, value, attributes)

    def _follow_path(self, label: str, value: Any, attributes: Sequence[str]) -> None:
        """Of a Python module, only what is used counts: `np.sqrt` does no harm."""
        for name in attributes:
            if not (isinstance(value, types.ModuleType) and hasattr(value, name)):
                break
            label, module, value = f"{label}.{name}", value, getattr(value, name)
            if origin(module) is Origin.USER:
                self._watch(label, ENTRY, vars(module), name)
        self._queue.append((label, value))

    def _visit_container(self, label: str, items: Any) -> None:
        if len(items) > _MOST_ITEMS:
            raise UnwatchableError(f"uses {label}, which has too many items to watch")
        if isinstance(items, tuple | frozenset):
            self._queue += ((f"{label}[{number}]", each) for number, each in enumerate(items))
        else:
            self._watch(label, LENGTH, items)
        if isinstance(items, dict):
            for key in items:
                name = repr(key) if is_plain(key) else "..."
                self._follow(f"{label}[{name}]", ENTRY, items, key)
        elif isinstance(items, set):
            for each in items:
                self._watch(label, "{1} in {0}", items, each)
            self._queue += ((label, each) for each in items)
        elif isinstance(items, list | deque):
            for number in range(len(items)):
                self._follow(f"{label}[{number}]", ITEM, items, number)
        if origin(type(items)) is Origin.USER:
            self._visit_attributes(label, items)
            self._visit_members(label, type(items))

    def _visit_object(self, label: str, value: Any) -> None:
        kind = type(value)
        if origin(kind) is Origin.IMPURE and not kind.__name__.endswith("Namespace"):
            raise UnwatchableError(f"uses {label}, a {kind.__name__}, which cannot be watched")
        if not (hasattr(value, "__dict__") or hasattr(value, "__slots__") or kind is object):
            raise UnwatchableError(f"uses {label}, a {kind.__name__}, which cannot be watched")
        if isinstance(value, Tensor):
            self._visit_tensor(label, value)
        elif isinstance(value, Module):
            self._visit_module(label, value)
        elif isinstance(value, Optimizer):
            self._visit_optimizer(label, value)
        if not isinstance(value, Module):
            self._visit_attributes(label, value)
        self._visit_members(label, kind)

    def _visit_attributes(self, label: str, value: Any) -> None:
        """Those that the code mentions, or all if it can make up names."""
        own = getattr(value, "__dict__", {})
        if origin(type(value)) is Origin.USER or isinstance(value, types.SimpleNamespace):
            self._watch(f"an attribute of {label}", LENGTH, own)
        for name in own:
            if name in self._names or ("*" in self._names and not name.startswith("_")):
                self._follow(f"{label}.{name}", ENTRY, own, name)

    def _visit_members(self, label: str, kind: type, also: Sequence[str] = ()) -> None:
        """What a user's class defines, and the code mentions or Python calls by itself."""
        for base in kind.__mro__:
            for name, member in vars(base).items() if origin(base) is Origin.USER else ():
                is_implicit = inspect.isfunction(member) and name.startswith("_")
                if (
                    name in also
                    or name in self._names
                    or (is_implicit and name not in _NOT_IN_A_STEP)
                ):
                    if isinstance(member, types.MemberDescriptorType):
                        continue
                    self._follow(f"{label}.{name}", ITEM, vars(base), name)

    def _visit_tensor(self, label: str, tensor: Tensor) -> None:
        if tensor.grad_fn is not None:
            raise UnwatchableError(f"uses {label}, which has a graph from outside the step")
        self.tensors.append(tensor)
        self._watch(label, "{0}._array", tensor)
        if self._watch(f"{label}.requires_grad", "{0}._requires_grad", tensor):
            leaf, hooks = tensor._as_leaf(), f"the hooks of {label}"
            if self._watch(hooks, "{0}.hooks", leaf):
                for table in (leaf.hooks_of(0).filters, leaf.hooks_of(0).accumulated):
                    self._watch(hooks, LENGTH, table)
                    self.facts += (fact(hooks, ENTRY, table, key) for key in table)

    def _visit_module(self, label: str, module: Module) -> None:
        """The framework's own code may read any attribute, but it only goes into members."""
        own = vars(module)
        self._watch(f"an attribute of {label}", LENGTH, own)
        for name, value in own.items():
            path = f"{label}.{name}"
            self._watch(path, ENTRY, own, name)
            if isinstance(value, CallHooks):
                self._queue += ((f"the hooks of {label}", table) for table in vars(value).values())
            elif isinstance(value, Tensor) or callable(value) or self._names & {name, "*"}:
                self._queue.append((path, value))

    def _visit_optimizer(self, label: str, optimizer: Optimizer) -> None:
        """Its settings and its state are left out, since a replay reads them anew."""
        groups = self._watch(label, "{0}.param_groups", optimizer)
        self._watch(label, LENGTH, groups)
        for number, group in enumerate(groups):
            self._watch(label, ITEM, groups, number)
            self._follow(f"{label}'s parameters", ENTRY, group, "params")
