"""A function in a user's file, with the user's own modules that the file imports.

Their text is read once and travels with the settings. So every run gets the code that its id was
made from, whatever happens to the files meanwhile.
"""

import ast
import hashlib
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple, Self

_MAIN = "rankwise_user_file"  # not the file's own name, which an installed module may have


class _Source(NamedTuple):
    module: str
    path: str
    text: bytes | None  # None for a folder that has no __init__.py


@dataclass(frozen=True)
class UserCode:
    function: str
    sources: tuple[_Source, ...]

    @classmethod
    def read(cls, file: Path, function: str) -> Self:
        file = file.resolve()
        sources = {_MAIN: _Source(_MAIN, str(file), file.read_bytes())}
        unread = [_MAIN]
        while unread:
            for name in _imports(sources[unread.pop()]) - sources.keys():
                if found := _beside(file, name):
                    sources[name] = found
                    unread.append(name)
        return cls(function, tuple(sources[name] for name in sorted(sources)))

    @property
    def digest(self) -> str:
        texts = [(each.module, each.text) for each in self.sources]
        return hashlib.sha256(repr(texts).encode()).hexdigest()

    def load(self) -> Callable[..., Any]:
        """Run the file afresh. Its modules take the place of those of the last one loaded."""
        for name, module in list(sys.modules.items()):
            if isinstance(getattr(module, "__dict__", {}).get("__loader__"), _Importer):
                del sys.modules[name]
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _Importer)]
        sys.meta_path.insert(0, _Importer(self.sources))
        function = getattr(importlib.import_module(_MAIN), self.function, None)
        if not callable(function):
            raise AttributeError(f"the file has no function {self.function}")
        return function


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, sources: tuple[_Source, ...]) -> None:
        self._sources = {each.module: each for each in sources}

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if source := self._sources.get(fullname):
            return ModuleSpec(fullname, self, origin=source.path, is_package=_is_package(source))
        return None

    def exec_module(self, module: Any) -> None:
        _, module.__file__, text = self._sources[module.__name__]
        exec(compile(text or b"", module.__file__, "exec", dont_inherit=True), vars(module))


def _imports(source: _Source) -> set[str]:
    """Every name that its import statements could mean as a module, with the packages above."""
    package = source.module if _is_package(source) else source.module.rpartition(".")[0]
    names = []
    for node in ast.walk(ast.parse(source.text or b"", source.path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


def _beside(file: Path, module: str) -> _Source | None:
    """A module of the file's folder or the current one, unless an installed one has its name."""
    folders = [file.parent, Path.cwd()]
    stems = [each.joinpath(*module.split(".")) for each in folders]
    files = [x for stem in stems for x in (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))]
    path = next((each for each in (*files, *stems) if each.exists()), None)
    if path is None or _is_installed(module.partition(".")[0], folders):
        return None
    return _Source(module, str(path), None if path in stems else path.read_bytes())


def _is_installed(name: str, folders: list[Path]) -> bool:
    elsewhere = [each for each in sys.path if Path(each).resolve() not in folders]
    ours = name in ("impl", "harness", "reference_torch")  # a checkout may be one of them
    return ours or name in sys.stdlib_module_names or bool(PathFinder.find_spec(name, elsewhere))


def _is_package(source: _Source) -> bool:
    return source.text is None or Path(source.path).name == "__init__.py"
